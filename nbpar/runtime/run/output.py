"""This module passes on what the workers print, log, warn about and display."""

import logging
import sys
import warnings
from typing import Any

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
            self._console.display(handle.label, *message.body)
            handle.status.displays_shown += 1
        elif message.kind == Kind.LOG:
            record = logging.makeLogRecord(message.body)
            record.msg = f"{handle.label}{record.msg}"
            logger = logging.getLogger(record.name)
            # A log file must get every record, even when there is no room to show more.
            if _saves_records(logger) or self._console.has_room():
                logger.handle(record)
        elif message.body not in self._warned and self._console.has_room():
            self._warned.add(message.body)
            text, module, name, filename, lineno = message.body
            category = getattr(sys.modules.get(module), name, None) or type(name, (Warning,), {})
            warnings.showwarning(handle.label + text, category, filename, lineno)


def _saves_records(logger: logging.Logger | None) -> bool:
    while logger:
        if set(map(type, logger.handlers)) - {logging.StreamHandler, logging.NullHandler}:
            return True
        logger = logger.parent if logger.propagate else None
    return False
