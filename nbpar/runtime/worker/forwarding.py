"""This module sends a worker's logs, warnings and displays to the kernel. Prints use pipes."""

import builtins
import contextlib
import importlib
import io
import logging
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

from nbpar.errors import NbparError
from nbpar.runtime.common.protocol import Display, Kind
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
        return str(body.data.get("text/plain", ""))
    return str(body["msg"] if kind == Kind.LOG else body[0])


def flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The user may have closed or replaced it.
            stream.flush()


def display(
    *objects: Any,
    raw: bool = False,
    metadata: Any = None,
    display_id: Any = None,
    update: bool = False,
    **_: Any,
) -> "DisplayHandle | None":
    if display_id is True:
        display_id = os.urandom(16).hex()
    if update and not display_id:
        raise TypeError("display(..., update=True) needs a display_id.")
    if display_id and not objects:  # This reserves a place for later updates.
        objects, raw = ({"text/plain": ""},), True
    for obj in objects:
        data, extra = (obj, {}) if raw else rich_display.bundle(obj)
        _send(Kind.DISPLAY, Display(data, {**extra, **(metadata or {})}, display_id, update))
    return DisplayHandle(display_id) if display_id else None


class DisplayHandle:
    """This stands in for IPython's class of the same name, which is slow to import."""

    def __init__(self, display_id: str) -> None:
        self.display_id = display_id

    def display(self, obj: Any, **options: Any) -> None:
        display(obj, display_id=self.display_id, **options)

    def update(self, obj: Any, **options: Any) -> None:
        self.display(obj, update=True, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        # Only IPython's own handle works in the kernel.
        return importlib.import_module("IPython.display").DisplayHandle, (self.display_id,)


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
    if "display" in vars(module):
        module.display = display
        module.clear_output = lambda wait=False: None  # It would wipe the other workers' output.


def _patch_bar(module: Any) -> None:
    # tqdm's default lock is a named semaphore, which a killed worker would leave behind.
    module.tqdm.set_lock(threading.RLock())
    original = module.tqdm.moveto

    def moveto(bar: Any, down: int) -> None:
        """Move down to a nested bar without newlines, which the kernel would take for lines."""
        if down > 0 and bar.fp in (sys.stdout, sys.stderr):
            bar.fp.write("\x1b[B" * down)
        else:
            original(bar, down)

    module.tqdm.moveto = moveto


def _patch_notebook_bar(module: Any) -> None:
    plain = sys.modules["tqdm.std"]
    module.tqdm = module.tqdm_notebook = plain.tqdm
    module.trange = module.tnrange = plain.trange


#: By module name, the patch that makes that module work in a worker.
PATCHES: dict[str, Callable[[Any], object]] = {
    "IPython.core.display": _patch_display,  # IPython 7 has the functions here.
    "IPython.core.display_functions": _patch_display,
    "pdb": lambda module: setattr(module, "set_trace", _no_keyboard),
    "tqdm.notebook": _patch_notebook_bar,
    "tqdm.std": _patch_bar,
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
