"""What an iteration prints, displays and logs goes into its log, and is played in the kernel."""

import contextlib
import io
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from nbpar.runtime.common.protocol import Kind
from nbpar.runtime.common.state import STATE
from .iteration_log import LogEvent

KINDS = ("stdout", "stderr", "display", "log")


class _Stream(io.TextIOBase):
    def __init__(self, name: str, emit: Callable[[LogEvent], bool]) -> None:
        self._name, self._emit, self._real = name, emit, getattr(sys, name)
        self._is_drawing = False

    def write(self, text: str) -> int:
        if (
            not isinstance(text, str)
            or self._draws_bar(text)
            or not self._emit(LogEvent(self._name, text))
        ):
            self._real.write(text)
        return len(text)

    def _draws_bar(self, text: str) -> bool:
        """Return whether this is part of a progress bar, which is of use only while it is live."""
        ends_bar = self._is_drawing and text == "\n"
        if text:
            self._is_drawing = self._name == "stderr" and text.startswith(
                ("\r", "\x1b[A", "\x1b[B")
            )
        return ends_bar or self._is_drawing

    def flush(self) -> None:
        self._real.flush()

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return int(self._real.fileno())

    def __getattribute__(self, name: str) -> Any:
        if name in ("buffer", "encoding", "errors", "reconfigure"):
            return getattr(self._real, name)
        return super().__getattribute__(name)


@contextlib.contextmanager
def recording(record: Callable[[LogEvent], bool]) -> Iterator[None]:
    """Pass this thread's output to ``record``. What that declines goes the usual way."""
    recorders = {threading.get_ident(): record}

    def emit(event: LogEvent) -> bool:
        recorder = recorders.get(threading.get_ident())
        return recorder is not None and recorder(event)

    def output_filter(kind: Kind, body: Any) -> bool:
        return kind in (Kind.DISPLAY, Kind.LOG) and emit(LogEvent(kind.name.lower(), body))

    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = _Stream("stdout", emit), _Stream("stderr", emit)
    try:
        STATE.run.output_filter = output_filter
        yield
    finally:
        sys.stdout, sys.stderr = streams
        recorders.clear()  # A logging handler may keep a stream.


def play(event: LogEvent) -> None:
    if event.kind == "display":
        options = event.body._asdict()
        sys.modules["IPython.display"].display(options.pop("data"), raw=True, **options)
    elif event.kind == "log":
        record = logging.makeLogRecord(event.body)
        logging.getLogger(record.name).handle(record)
    else:
        getattr(sys, event.kind).write(event.body)
