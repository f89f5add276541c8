"""This module turns the failures of items into the exceptions that the user sees."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from nbpar import units
from nbpar.errors import NbparError, WorkerDied, add_note
from nbpar.runtime.common.protocol import Failure
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.common.user_frames import rebuild_error
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers.tracebacks import line_of, traceback_of
from nbpar.transfer.sender import Sender


def exception_of(failure: Failure, payloads: Iterator[Payload], sender: Sender) -> BaseException:
    """Return the worker's exception, or a stand-in with its name, message and traceback."""
    error = None
    if failure.sent:
        with contextlib.suppress(Exception):
            error = sender.unpack(next(payloads))
    if not isinstance(error, BaseException):
        error = type(failure.name, (Exception,), {"__module__": "builtins"})(failure.text)
        error.with_traceback(traceback_of(failure.frames))
    if isinstance(error, SystemExit):
        # If it were raised here, it would end the user's script without a word.
        died = WorkerDied(f"The code called sys.exit({failure.text}), which only ends a worker.")
        return died.with_traceback(error.__traceback__)
    if failure.stage == Stage.LOADING and not isinstance(error, NbparError):
        what = "The data" if failure.item < 0 else "The item"
        return rebuild_error(f"{what} could not be rebuilt in the worker", error)
    if failure.stage != Stage.RUNNING and not isinstance(error, NbparError):
        return rebuild_error("The result could not be sent back", error)
    if isinstance(error, NameError) and (name := getattr(error, "name", None)):
        _explain_missing_name(error, name, sender)
    return error


def _explain_missing_name(error: NameError, name: str, sender: Sender) -> None:
    if name in sender.refused:
        add_note(error, str(sender.refused[name]))
    elif name in sender.namespace and name not in sender.names_sent():
        note = f"The notebook has `{name}`, but it was not sent. Write its name in the code."
        add_note(error, note)


def _type_and_place(error: BaseException) -> tuple[Any, ...]:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return type(error).__name__, last and (last.tb_frame.f_code.co_filename, line_of(last))


def group_alike(errors: dict[int, BaseException], chosen: int) -> list[list[int]]:
    """Group the errors' indices by type and line, with the group of ``chosen`` first."""
    groups: dict[tuple[Any, ...], list[int]] = {_type_and_place(errors[chosen]): []}
    for index in sorted(errors):
        groups.setdefault(_type_and_place(errors[index]), []).append(index)
    return list(groups.values())


def _has_partial(error: BaseException) -> bool:
    """Return whether the name is taken, without running the exception's own `__getattr__`."""
    return "partial" in vars(error) or hasattr(type(error), "partial")


def attach_partial(error: BaseException, results: dict[int, Any], remedy: str = "") -> None:
    """Put the finished results in ``error.partial``, and say so in a note."""
    if isinstance(error, NbparError) or not _has_partial(error):
        vars(error)["partial"] = results
        if results:
            verb = "is" if len(results) == 1 else "are"
            finished = units.count(len(results), "finished result")
            remedy = f"{finished} {verb} in this error's `.partial`. {remedy}".strip()
            # If Python is interactive, the error may have no name. A job's is not the last value.
            if hasattr(sys, "ps1") and threading.current_thread() is threading.main_thread():
                remedy += (
                    "\nTo keep the results, run next: import sys; finished = sys.last_value.partial"
                )
    if remedy:
        add_note(error, remedy.strip())
