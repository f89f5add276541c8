"""Passes on what the workers print, log, warn about and display."""

from __future__ import annotations

import logging
import sys
import warnings
from typing import Any

from nbpar.runtime.common.protocol import Kind, Message
from nbpar.runtime.common.status_page import SHOWN

from .reporter import Reporter
from .worker_handle import WorkerHandle


class OutputRelay:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._warned: set[tuple[Any, ...]] = set()

    def drain(self, seat: WorkerHandle) -> None:
        for name, output, lines in seat.streams:
            # Bounded, so that a worker which never stops printing cannot hold the notebook here.
            for _ in range(16):
                if not (data := output.read()):
                    break
                if name == "stderr":
                    seat.last_words = (seat.last_words + data)[-2000:]
                if text := lines.feed(data):
                    self._reporter.write(name, text)

    def finish(self, seat: WorkerHandle) -> None:
        for name, _, lines in seat.streams:
            if text := lines.finish():
                self._reporter.write(name, text)

    def pass_on(self, seat: WorkerHandle, message: Message) -> None:
        if message.kind == Kind.DISPLAY:
            self._reporter.display(seat.label, *message.body)
            seat.worker.status.fields[SHOWN] += 1
        elif message.kind == Kind.LOG:
            record = logging.makeLogRecord(message.body)
            record.msg = f"{seat.label}{record.msg}"
            logger = logging.getLogger(record.name)
            # A log file must get every record, whatever there is room to show.
            if _is_kept(logger) or self._reporter.admits():
                logger.handle(record)
        elif message.body not in self._warned and self._reporter.admits():
            self._warned.add(message.body)
            text, module, name, filename, lineno = message.body
            category = getattr(sys.modules.get(module), name, None) or type(name, (Warning,), {})
            warnings.showwarning(seat.label + text, category, filename, lineno)


def _is_kept(logger: logging.Logger | None) -> bool:
    while logger:
        if any(
            type(h) not in (logging.StreamHandler, logging.NullHandler) for h in logger.handlers
        ):
            return True
        logger = logger.parent if logger.propagate else None
    return False
