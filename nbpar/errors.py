"""The exceptions and the warning category that nbpar raises."""

from __future__ import annotations

import contextlib
import pickle
import sys
import warnings
from types import FrameType
from typing import Any


class NbparError(Exception):
    """Base of every error that nbpar itself raises."""

    __module__ = "nbpar"

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        #: The results that had finished when the run failed, by item or rank.
        self.partial: dict[int, Any] = {}


class TransferError(NbparError, pickle.PicklingError):
    """An object could not travel to or from a worker."""

    __module__ = "nbpar"


class WorkerDied(NbparError):
    """A worker crashed, exited or was killed."""

    __module__ = "nbpar"


class TaskTimeout(NbparError):
    """An item or rank ran for longer than ``timeout``."""

    __module__ = "nbpar"


class ForkBombError(NbparError):
    """Processes multiplied past their budget."""

    __module__ = "nbpar"


class MemoryLimitError(NbparError):
    """A run needed more memory than it may have."""

    __module__ = "nbpar"


class LoopError(NbparError):
    """A loop cannot be split without changing its result."""

    __module__ = "nbpar"


class NbparWarning(UserWarning):
    """The run may differ from what serial code would have done."""


def add_note(error: BaseException, note: str) -> None:
    """``error.add_note``, which Python 3.10 lacks."""
    if sys.version_info < (3, 11):
        with contextlib.suppress(OSError):  # The error may be that no descriptor is left.
            import exceptiongroup  # noqa: F401  # Importing it makes tracebacks show notes.
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def warn(message: str) -> None:
    """Warn at the user's line, every time: a cell that is run again has the same fault."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PLUMBING:
        frame = frame.f_back
    # The outermost frame of a worker is the command that started it.
    if frame is None or (frame.f_back is None and frame.f_code.co_filename == "<string>"):
        warnings.warn_explicit(message, NbparWarning, "nbpar", 0)
    else:
        warnings.warn_explicit(message, NbparWarning, frame.f_code.co_filename, frame.f_lineno)


_PLUMBING = {"nbpar", "IPython", "contextlib", "cloudpickle"}
