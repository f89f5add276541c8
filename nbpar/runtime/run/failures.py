"""Builds the exceptions that the user sees."""

from __future__ import annotations

import contextlib
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from nbpar import system, units
from nbpar.errors import (
    MemoryLimitError,
    NbparError,
    TaskTimeout,
    TransferError,
    WorkerDied,
    add_note,
)
from nbpar.runtime.common.protocol import Failure, Stage
from nbpar.runtime.common.status_page import STAGE
from nbpar.runtime.pool.backend import Host
from nbpar.runtime.worker.line_tracker import best_line
from nbpar.transfer.code.code_names import PACKAGE_FOLDER
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers.tracebacks import line_of, relink, traceback_of
from nbpar.transfer.sender import Sender

from .reporter import Reporter
from .worker_handle import State, WorkerHandle


def rebuild(failure: Failure, payloads: Iterator[Payload], sender: Sender) -> BaseException:
    """The worker's exception, or a stand-in with its name, message and traceback."""
    error = None
    if failure.sent:
        with contextlib.suppress(Exception):
            error = sender.unpack(next(payloads))
    if not isinstance(error, BaseException):
        error = type(failure.name, (Exception,), {"__module__": "builtins"})(failure.text)
        error.with_traceback(traceback_of(failure.frames))
    if isinstance(error, SystemExit):
        # Raised here, it would end the user's script without a word.
        died = WorkerDied(f"The code called sys.exit({failure.text}), which only ends a worker.")
        return died.with_traceback(error.__traceback__)
    if failure.stage != Stage.RUNNING and not isinstance(error, NbparError):
        what = "The data" if failure.item < 0 else "The item"
        action = f"{what} could not be rebuilt in the worker"
        return undeliverable(
            action if failure.stage == Stage.LOADING else "The result could not be sent back", error
        )
    if isinstance(error, NameError) and (name := getattr(error, "name", None)):
        _explain_missing(error, name, sender)
    if isinstance(error, AttributeError):
        _explain_added_attribute(error)
    return error


def undeliverable(what: str, cause: BaseException) -> TransferError:
    remedy = "Check the __setstate__ or __reduce__ in the traceback above."
    if isinstance(cause, ImportError):
        remedy = "Modules travel by name, so both sides must be able to import this one."
    error = TransferError(f"{what}: {type(cause).__name__}: {cause}\n  {remedy}")
    error.__cause__ = cause.with_traceback(_users_part(cause.__traceback__))
    return error


def _explain_added_attribute(error: AttributeError) -> None:
    """`tqdm.pandas()` and accessors add to pandas' classes, which travel by name."""
    match = re.match(r"'(DataFrame|Series|Index)' object has no attribute '(\w+)'", str(error))
    if match and hasattr(getattr(sys.modules.get("pandas"), match[1], None), match[2]):
        add_note(
            error,
            f"The notebook added `{match[2]}` to pandas. Run that line in the workers' code too.",
        )


def _explain_missing(error: NameError, name: str, sender: Sender) -> None:
    if name in sender.refused:
        add_note(error, str(sender.refused[name]))
    elif name in sender.namespace and name not in sender.names_sent():
        add_note(
            error, f"The notebook has `{name}`, but only variables that the code names are sent."
        )


def doing(seat: WorkerHandle, subject: str) -> str:
    stage = seat.worker.status.fields[STAGE]
    if seat.state is State.STARTING:
        return "while starting"
    if seat.state is State.LOADING:
        return "while receiving the notebook's code and data"
    if seat.state is not State.BUSY:
        return "while it had no work"
    if stage == Stage.RETURNING:
        return f"while sending back the result of {subject}"
    return f"on {subject}" if stage == Stage.RUNNING else f"while receiving {subject}"


def last_line(seat: WorkerHandle, reporter: Reporter) -> str:
    """And on a cluster, the host."""
    host = f"\n  Host: {seat.worker.host.name}" if seat.worker.host else ""
    return _last_line(seat, reporter) + host


def _last_line(seat: WorkerHandle, reporter: Reporter) -> str:
    line = best_line(seat.streams[1][2].take_crash_stack()) or seat.worker.status.line()
    if line is None:
        return ""
    file, number, function = line
    where = "" if function == "<module>" else f", in {function}"
    source = linecache.getline(file, number).strip()
    return f"\n  Last line: {reporter.place(file)}, line {number}{where}" + (
        source and f"\n    {source}"
    )


def died(seat: WorkerHandle, subject: str, reporter: Reporter) -> WorkerDied:
    worker = seat.worker
    code = worker.child.exit_code()
    how = "was stopped" if code is None else system.describe_exit(code)
    text = f"{seat.title} {how} {doing(seat, subject)}.{last_line(seat, reporter)}"
    if code is None:
        text += f"\n  {worker.launcher.complaint()}"
    elif seat.state is State.STARTING:
        said = seat.last_words.decode(errors="replace").strip().splitlines()[-3:]
        text += "".join(f"\n  {line}" for line in said)
    elif "SIGKILL" in how:
        text += "\n  The system does this when memory runs out. Try fewer workers or smaller items."
    elif code < 0 or "killed" in how:
        text += (
            "\n  The crash was in compiled code that this line called, often on a damaged input."
        )
    return WorkerDied(text)


def on(host: Host | None) -> str:
    return f" on {host.name}" if host else ""


def died_on_host(seat: WorkerHandle, subject: str, reporter: Reporter) -> NbparError:
    host = seat.worker.host
    assert host
    if seat.worker.lost:
        return WorkerDied(
            f"The host {host.name} was lost, and with it {seat.title}, {doing(seat, subject)}.\n"
            f"  {seat.worker.launcher.complaint()}"
        )
    if memory := host.starved.pop(seat.worker.child.pid, None):
        return out_of_memory(seat, subject, reporter, memory)
    return died(seat, subject, reporter)


def out_of_memory(
    seat: WorkerHandle, subject: str, reporter: Reporter, memory: system.Memory | None = None
) -> MemoryLimitError:
    memory = memory or system.memory()
    return MemoryLimitError(
        f"The {memory.source} ran out of memory ({units.size(memory.limit)}), and the system killed "
        f"{seat.title} {doing(seat, subject)}.{last_line(seat, reporter)}\n"
        "  Use fewer workers, or smaller items."
    )


def timed_out(seat: WorkerHandle, subject: str, limit: float, reporter: Reporter) -> TaskTimeout:
    return TaskTimeout(
        f"{seat.title} took more than {limit:g} s {doing(seat, subject)}, and was stopped."
        f"{last_line(seat, reporter)}\n  Raise the timeout if it only needs more time."
    )


def _site(error: BaseException) -> tuple[Any, ...]:
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    return type(error).__name__, last and (last.tb_frame.f_code.co_filename, line_of(last))


def summarize(errors: dict[int, BaseException], chosen: int, noun: str) -> BaseException:
    """One of several failures, with notes on where else it happened and on the others."""
    groups: dict[tuple[Any, ...], list[int]] = {_site(errors[chosen]): []}
    for index in sorted(errors):
        groups.setdefault(_site(errors[index]), []).append(index)
    same, *others = groups.values()
    if noun == "rank":
        add_note(errors[chosen], f"Raised on {units.numbered(noun, same)}.")
    elif len(same) > 1:
        add_note(errors[chosen], f"Also raised on {units.numbered(noun, set(same) - {chosen})}.")
    for group in others[:3]:
        other = errors[group[0]]
        summary = f"{type(other).__name__}: {str(other).partition(chr(10))[0][:200]}"
        add_note(errors[chosen], f"On {units.numbered(noun, group)}: {summary}")
    return errors[chosen]


def attach_partial(error: BaseException, results: dict[int, Any], remedy: str = "") -> None:
    if isinstance(error, NbparError) or not hasattr(error, "partial"):
        vars(error)["partial"] = results
        if results:
            verb = "is" if len(results) == 1 else "are"
            finished = units.count(len(results), "finished result")
            remedy = f"{finished} {verb} in this error's `.partial`. {remedy}".strip()
            if hasattr(sys, "ps1"):  # It is interactive, so there may be no name for the error.
                remedy += "\nTo keep that, run next: import sys; finished = sys.last_value.partial"
    if remedy:
        add_note(error, remedy.strip())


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
    """Takes nbpar's frames out of a traceback. They would also keep the run's data alive."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            whole = error.__traceback__
            error.with_traceback(_users_part(whole))
            if sys.version_info < (3, 11) and whole and error.__traceback__ is not whole:
                # Python 3.10 goes on with the traceback that it had. Its first frame cannot be
                # cut, so ask IPython to skip that one.
                whole.tb_next = _users_part(whole.tb_next)
                whole.tb_frame.f_locals["__tracebackhide__"] = True
            # A second interrupt carries the first, whose frames may hold a half-filled segment.
            while isinstance(error := error.__context__, KeyboardInterrupt):
                error.with_traceback(_users_part(error.__traceback__))
