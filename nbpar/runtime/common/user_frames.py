"""This module keeps nbpar's own frames out of the tracebacks that the user sees."""

import contextlib
import os
import re
import sys
from types import TracebackType

from nbpar.errors import TransferError
from nbpar.transfer.code.code_names import PACKAGE_FOLDER, is_users_file
from nbpar.transfer.reducers.tracebacks import frames_of, relink

#: Pickle calls these methods to fill a container or to make a key, and sets attributes afterwards.
_CALLED_WHILE_EMPTY = ("__setitem__", "__hash__", "append", "extend")


def users_part(traceback: TracebackType | None) -> TracebackType | None:
    """Return a traceback without nbpar's frames."""
    if os.environ.get("NBPAR_DEBUG"):
        return traceback
    kept = []
    while traceback:
        file = traceback.tb_frame.f_code.co_filename
        if not file.startswith(PACKAGE_FOLDER) and file != contextlib.__file__:
            kept.append(traceback)
        traceback = traceback.tb_next
    for link in reversed(kept):
        traceback = relink(link, traceback)
    return traceback


class hidden_frames:
    """This takes nbpar's frames out of a traceback. They would also keep the run's data alive."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            return
        whole = error.__traceback__
        error.with_traceback(users_part(whole))
        if sys.version_info < (3, 11) and whole and error.__traceback__ is not whole:
            # Python 3.10 goes on with the traceback that it had. Its first frame cannot be cut,
            # so ask IPython to skip that one.
            whole.tb_next = users_part(whole.tb_next)
            whole.tb_frame.f_locals["__tracebackhide__"] = True
        # A second interrupt carries the first, whose frames may hold a half-filled segment.
        while isinstance(error := error.__context__, KeyboardInterrupt):
            error.with_traceback(users_part(error.__traceback__))


def text_of(error: BaseException) -> str:
    """Return an error's message, even if its own code fails to make one."""
    try:
        return str(error)
    except Exception:
        return "<the exception's __str__ failed>"


def rebuild_error(what: str, cause: BaseException) -> TransferError:
    """Return the error for an object that could not be rebuilt, with its cause's user frames."""
    cause.with_traceback(users_part(cause.__traceback__))
    lines = [f"{what}: {type(cause).__name__}: {text_of(cause)}", _rebuild_remedy(cause)]
    error = TransferError("\n  ".join(filter(None, lines)))
    error.__cause__ = cause
    return error


def _rebuild_remedy(cause: BaseException) -> str:
    """Return the remedy that the traceback bears out, or "" if there is none."""
    frames = [frame for frame in frames_of(cause) if frame.file != contextlib.__file__]
    # The outermost frame is the one that pickle itself has called.
    called = frames[0] if frames else None
    if module := next((f.module for f in frames[:1] if f.function == "<module>"), None):
        return f"Modules travel by name, and importing {module} failed there."
    if isinstance(cause, ImportError):
        return "Modules travel by name, so both sides must be able to import this one."
    if called is None:
        if isinstance(cause, TypeError) and re.search(r"__new__\(\) missing", str(cause)):
            return "Give that class a __getnewargs__ that returns the arguments of its __new__."
        return ""
    if not (called.module == "__main__" or is_users_file(called.file)):
        return (
            f"{called.module.partition('.')[0]} failed to copy one of its objects. Make that object "
            "where it is used, or return plain data in its place."
        )
    if called.function == "__getattr__":
        return (
            "Pickle calls __getattr__ on an object that has no attributes yet. Begin that method "
            'with: if name.startswith("__"): raise AttributeError(name)'
        )
    if called.function in _CALLED_WHILE_EMPTY:
        return (
            f"Pickle calls {called.function} before the object has its attributes. Give its class "
            "a __reduce__ that returns the class and the arguments to call it with."
        )
    return f"Check the {called.function} in the traceback above."
