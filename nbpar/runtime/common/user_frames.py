"""This module keeps nbpar's own frames out of the tracebacks that the user sees."""

import contextlib
import os
import sys
from types import TracebackType

from nbpar.errors import TransferError
from nbpar.transfer.code.code_names import PACKAGE_FOLDER
from nbpar.transfer.reducers.tracebacks import relink


def _users_part(traceback: TracebackType | None) -> TracebackType | None:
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
        error.with_traceback(_users_part(whole))
        if sys.version_info < (3, 11) and whole and error.__traceback__ is not whole:
            # Python 3.10 goes on with the traceback that it had. Its first frame cannot be cut,
            # so ask IPython to skip that one.
            whole.tb_next = _users_part(whole.tb_next)
            whole.tb_frame.f_locals["__tracebackhide__"] = True
        # A second interrupt carries the first, whose frames may hold a half-filled segment.
        while isinstance(error := error.__context__, KeyboardInterrupt):
            error.with_traceback(_users_part(error.__traceback__))


def rebuild_error(what: str, cause: BaseException) -> TransferError:
    """Return the error for an object that could not be rebuilt, with its cause's user frames."""
    remedy = "Check the __setstate__ or __reduce__ in the traceback above."
    if isinstance(cause, ImportError):
        remedy = "Modules travel by name, so both sides must be able to import this one."
    error = TransferError(f"{what}: {type(cause).__name__}: {cause}\n  {remedy}")
    error.__cause__ = cause.with_traceback(_users_part(cause.__traceback__))
    return error
