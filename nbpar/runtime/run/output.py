"""This module passes on what the workers print, log, warn about and display."""

import copy
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from nbpar.errors import NO_LINE, users_line
from nbpar.runtime.common.protocol import Kind, Message
from .console import Console
from .worker_handle import WorkerHandle

#: Reading stops after this many reads, because a worker may never stop printing.
_READS_AT_ONCE = 16


class OutputRelay:
    """This writes the output of one run's workers to its console, labelled by worker."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._warned: set[tuple[Any, ...]] = set()

    def drain(self, handle: WorkerHandle) -> None:
        """Pass on the whole lines that the worker has printed so far."""
        child = handle.worker.child
        for name, stream in (("stdout", child.stdout), ("stderr", child.stderr)):
            for _ in range(_READS_AT_ONCE):
                if not (data := stream.read()):
                    break
                if name == "stderr":
                    handle.stderr_tail = (handle.stderr_tail + data)[-2000:]
                if text := handle.lines[name].feed(data):
                    self._console.write(name, text)

    def finish(self, handle: WorkerHandle) -> None:
        """Pass on the worker's unfinished lines too, since no more will come."""
        for name, lines in handle.lines.items():
            if text := lines.finish():
                self._console.write(name, text)

    def pass_on(self, handle: WorkerHandle, message: Message) -> None:
        """Show a display, log or warning."""
        if message.kind == Kind.DISPLAY:
            self._console.display(handle.label, message.body)
            handle.status.displays_shown += 1
        elif message.kind == Kind.LOG:
            self._log(handle.label, logging.makeLogRecord(message.body))
        elif message.body not in self._warned and self._console.has_room():
            self._warned.add(message.body)
            text, module, name, filename, lineno = message.body
            if (filename, lineno) == NO_LINE:
                filename, lineno = users_line()
            category: Any = getattr(sys.modules.get(module), name, None) or type(
                name, (Warning,), {}
            )
            # After `logging.captureWarnings`, a warning is a log record, and may go to a file.
            is_logged = getattr(warnings.showwarning, "__module__", "") == "logging"
            label = "" if is_logged else handle.label
            self._console.show_warning(label + text, category, filename, lineno)

    def _log(self, label: str, record: logging.LogRecord) -> None:
        """Do as `Logger.handle` does, but label and limit what goes to the screen, and only that."""
        logger = logging.getLogger(record.name)
        if logger.disabled or not (passed := logger.filter(record)):
            return
        # From Python 3.12 on, a filter may return a record to use in place of this one.
        record = passed if isinstance(passed, logging.LogRecord) else record
        labelled = copy.copy(record)
        labelled.msg = f"{label}{record.msg}"
        for handler in list(_handlers_of(logger)) or filter(None, [logging.lastResort]):
            if record.levelno < handler.level:
                continue
            if not _writes_to_screen(handler):
                handler.handle(record)
            elif self._console.has_room():
                handler.handle(labelled)


def _handlers_of(logger: logging.Logger | None) -> Iterator[logging.Handler]:
    while logger:
        yield from logger.handlers
        logger = logger.parent if logger.propagate else None


def _writes_to_screen(handler: logging.Handler) -> bool:
    screens = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    return isinstance(handler, logging.StreamHandler) and handler.stream in filter(None, screens)
