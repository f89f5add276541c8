"""A worker's output, logs, warnings and displays, on their way to the notebook."""

from __future__ import annotations

import builtins
import contextlib
import faulthandler
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from nbpar.errors import NbparError
from nbpar.runtime.common.protocol import Kind

from . import rich_display

#: What must be done before the current item counts as finished.
after_item: list[Callable[[], object]] = []
_outlets: list[Callable[[Kind, Any], None]] = []
_TEXT = (str, int, float, bool, type(None))


def _send(kind: Kind, body: Any) -> None:
    flush()
    _outlets[-1](kind, body)


@contextlib.contextmanager
def diverted(take: Callable[[Kind, Any], bool]) -> Iterator[None]:
    """Offer each display, log and warning to ``take`` first."""
    usual = _outlets[-1]
    _outlets.append(lambda kind, body: None if take(kind, body) else usual(kind, body))
    try:
        yield
    finally:
        _outlets.pop()


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The user may have closed or replaced it.
            stream.flush()


def display(*objects: Any, raw: bool = False, metadata: Any = None, **_: Any) -> None:
    for obj in objects:
        data, extra = (obj, {}) if raw else rich_display.bundle(obj)
        _send(Kind.DISPLAY, (data, {**extra, **(metadata or {})}))


def _no_keyboard(*_: Any, **__: Any) -> NoReturn:
    raise NbparError(
        "input() and breakpoint() cannot work in a worker, which has no keyboard.\n"
        "  Run this in the notebook's own process with --workers 0 (or workers=0)."
    )


class _LogForwarder(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            self.format(record)  # fills in `message` and `exc_text`
            fields = {k: v if type(v) in _TEXT else str(v) for k, v in vars(record).items()}
            _send(Kind.LOG, {**fields, "msg": record.message, "args": None, "exc_info": None})
        except Exception:
            self.handleError(record)


def _forward_warning(
    message: Any, category: type, filename: str, lineno: int, *_: Any, **__: Any
) -> None:
    _send(Kind.WARNING, (str(message), category.__module__, category.__name__, filename, lineno))


def _patch_display(module: Any) -> None:
    module.display = display
    module.clear_output = lambda wait=False: None  # It would wipe the other workers' output.


def _patch_notebook_bar(module: Any) -> None:
    plain = sys.modules["tqdm.std"]
    module.tqdm = module.tqdm_notebook = plain.tqdm
    module.trange = module.tnrange = plain.trange


#: By module: what makes it work in a worker.
PATCHES: dict[str, Callable[[Any], object]] = {
    "IPython.core.display_functions": _patch_display,
    "pdb": lambda module: setattr(module, "set_trace", _no_keyboard),
    "tqdm.notebook": _patch_notebook_bar,
    # Its default lock is a named semaphore, which a killed worker would leave behind.
    "tqdm.std": lambda module: module.tqdm.set_lock(threading.RLock()),
}


def install(outlet: Callable[[Kind, Any], None]) -> None:
    _outlets.append(outlet)
    faulthandler.enable(2)


def begin_run(*, root_logs: bool) -> None:
    """Set up afresh, whatever the last run did to the streams and handlers."""
    for name, fd in (("stdout", 1), ("stderr", 2)):
        pipe = io.BufferedWriter(io.FileIO(fd, "w", closefd=False))
        stream = io.TextIOWrapper(pipe, "utf-8", "backslashreplace", "\n", line_buffering=True)
        setattr(sys, name, stream)
    vars(builtins).update(input=_no_keyboard, display=display)
    sys.breakpointhook = _no_keyboard
    warnings.showwarning = _forward_warning
    # With no root handler in the notebook, logging.basicConfig() must still work in a worker.
    logging.root.handlers[:] = [_LogForwarder()] if root_logs else []
    logging.lastResort = _LogForwarder()
    after_item.clear()
