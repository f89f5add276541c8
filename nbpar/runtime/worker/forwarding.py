"""This module sends a worker's logs, warnings and displays to the kernel. Prints use pipes."""

import builtins
import contextlib
import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from nbpar.errors import NbparError
from nbpar.runtime.common.protocol import Kind
from nbpar.runtime.common.state import STATE
from . import rich_display

_PLAIN = (str, int, float, bool, type(None))


def _send(kind: Kind, body: Any) -> None:
    flush()
    if not ((divert := STATE.run.output_filter) and divert(kind, body)):
        STATE.send_output(kind, body)


def as_text(kind: Kind, body: Any) -> str:
    """Return the plain text of a display, log or warning."""
    if kind == Kind.DISPLAY:
        return str(body[0]["text/plain"])
    return str(body["msg"] if kind == Kind.LOG else body[0])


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
            self.format(record)  # This fills in `message` and `exc_text`.
            fields = {k: v if type(v) in _PLAIN else str(v) for k, v in vars(record).items()}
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


#: By module name, the patch that makes that module work in a worker.
PATCHES: dict[str, Callable[[Any], object]] = {
    "IPython.core.display_functions": _patch_display,
    "pdb": lambda module: setattr(module, "set_trace", _no_keyboard),
    "tqdm.notebook": _patch_notebook_bar,
    # tqdm's default lock is a named semaphore, which a killed worker would leave behind.
    "tqdm.std": lambda module: module.tqdm.set_lock(threading.RLock()),
}


def begin_run(*, root_logs: bool) -> None:
    """Install new streams and handlers, whatever the last run did to them."""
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
