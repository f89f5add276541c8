"""This module defines nbpar's exceptions and warning category, and adds notes and warnings."""

import contextlib
import pickle
import sys
import warnings
from types import FrameType
from typing import Any

_NOT_USER_CODE = {"nbpar", "IPython", "contextlib", "cloudpickle", "threading", "joblib"}
#: A warning has this place if no line of the user's is running in its process.
NO_LINE = "nbpar", 0


class NbparError(Exception):
    """This is the base of every error that nbpar itself raises.

    Its ``partial`` has the results that had finished when the run failed, by item or rank.
    """

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        self.partial: dict[int, Any] = {}


class TransferError(NbparError, pickle.PicklingError):
    """An object could not travel to or from a worker."""


class WorkerDied(NbparError):
    """A worker crashed, exited or was killed."""


class TaskTimeout(NbparError):
    """An item or rank ran for longer than ``timeout``."""


class ForkBombError(NbparError):
    """Processes multiplied past their budget."""


class MemoryLimitError(NbparError):
    """A run needed more memory than it may have."""


class LoopError(NbparError):
    """A loop cannot be split without changing its result."""


# Tracebacks and pickles name the errors by their public path, such as `nbpar.WorkerDied`.
for _error in (NbparError, *NbparError.__subclasses__()):
    _error.__module__ = "nbpar"


class NbparWarning(UserWarning):
    """The run may differ from what serial code would have done."""


def add_note(error: BaseException, note: str) -> None:
    """Add a note to an error, once. Python 3.10 lacks ``error.add_note``."""
    if sys.version_info < (3, 11):
        with contextlib.suppress(OSError):  # The error may be that no descriptor is left.
            import exceptiongroup  # noqa: F401  # Importing it makes tracebacks show notes.
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def users_line() -> tuple[str, int]:
    """Return the file and line from which the user's code has called nbpar, or `NO_LINE`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_USER_CODE:
        frame = frame.f_back
    # The outermost frame of a worker is the command that started it.
    if frame is None or (frame.f_back is None and frame.f_code.co_filename == "<string>"):
        return NO_LINE
    return frame.f_code.co_filename, frame.f_lineno


def warn(message: str) -> None:
    """Warn at the user's line, every time: a cell that is run again has the same fault."""
    warnings.warn_explicit(message, NbparWarning, *users_line())
