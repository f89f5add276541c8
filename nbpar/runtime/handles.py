"""`nbpar.per_worker` makes stand-ins for handles that each process must open for itself.

Stored results refer to `PerWorker` by this module's name, so it must not move.
"""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nbpar import system
from nbpar.transfer.mutations import quick_digest
from .common.state import STATE

_stand_ins: weakref.WeakValueDictionary[int, PerWorker] = weakref.WeakValueDictionary()
_inherited: list[object] = []
_lock = threading.RLock()


def _after_fork() -> None:
    global _lock
    # The parent's handles are kept alive, because closing them here could corrupt its files.
    _inherited.append(dict(STATE.open_handles))
    STATE.open_handles.clear()
    _lock = threading.RLock()


system.after_fork(_after_fork)


def tokens_in_use() -> list[str]:
    return [stand_in._nbpar_token for stand_in in list(_stand_ins.values())]


def close_all_but(tokens: list[str]) -> None:
    """Drop the handles whose stand-ins the notebook no longer has."""
    for token in STATE.open_handles.keys() - set(tokens):
        del STATE.open_handles[token]


def flush_all() -> None:
    """Flush the open handles after a run. The notebook may read the files next."""
    for _, _, handle in list(STATE.open_handles.values()):
        if hasattr(type(handle), "flush"):
            with contextlib.suppress(ValueError):  # It is closed.
                handle.flush()


class PerWorker:
    """This opens its handle on first use in each process, and then acts as that handle."""

    __slots__ = ("__weakref__", "_nbpar_factory", "_nbpar_own", "_nbpar_token")
    _nbpar_factory: Callable[[], Any]
    _nbpar_own: tuple[int, Any] | None
    _nbpar_token: str

    def __init__(self, factory: Callable[[], Any] | None, token: str = "") -> None:
        object.__setattr__(self, "_nbpar_factory", factory)
        object.__setattr__(self, "_nbpar_token", token or os.urandom(8).hex())
        object.__setattr__(self, "_nbpar_own", None)
        _stand_ins[id(self)] = self
        if not token:
            weakref.finalize(self, STATE.open_handles.pop, self._nbpar_token, None).atexit = False

    def __reduce__(self) -> Any:
        # The factory goes as state, because it often refers back to the stand-in's holder.
        return PerWorker, (None, self._nbpar_token), (self._nbpar_factory,)

    def __setstate__(self, state: tuple[Any]) -> None:
        object.__setattr__(self, "_nbpar_factory", state[0])

    def __getattr__(self, name: str) -> Any:
        # IPython and copy probe for such names; that must not open a file.
        if name.startswith(("_nbpar", "_ipython", "_repr_", "__deepcopy", "__wrapped")):
            raise AttributeError(name)
        return getattr(_handle(self), name)

    def __repr__(self) -> str:
        return f"nbpar.per_worker({self._nbpar_factory!r})"


def _handle(stand_in: PerWorker) -> Any:
    own = stand_in._nbpar_own
    if own is None or own[0] != os.getpid():
        with _lock:
            own = os.getpid(), _open(stand_in._nbpar_token, stand_in._nbpar_factory)
        object.__setattr__(stand_in, "_nbpar_own", own)
    return own[1]


def _open(token: str, factory: Callable[[], Any]) -> Any:
    """Reuse an earlier run's handle only if the factory, with all that it reads, is the same."""
    before, run, handle = STATE.open_handles.get(token, (None, None, None))
    if run is not STATE.run.marker:
        now = quick_digest(factory)
        if now is None or now != before:
            STATE.open_handles.pop(token, None)
            del handle  # Close the old one first: it may hold a lock on the file.
            handle = factory()
        STATE.open_handles[token] = now, STATE.run.marker, handle
    return handle


def _forward(action: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: action(_handle(self), *args, **kwargs)


_FORWARDED: dict[str, Callable[..., Any]] = {
    "setattr": setattr,
    "delattr": delattr,
    "getitem": operator.getitem,
    "setitem": operator.setitem,
    "delitem": operator.delitem,
    "contains": operator.contains,
    "len": len,
    "bool": bool,
    "iter": iter,
    "next": next,
    "call": lambda handle, /, *args, **kwargs: handle(*args, **kwargs),
    "enter": lambda handle: handle.__enter__(),
    "exit": lambda handle, *error: handle.__exit__(*error),
}
for _name, _action in _FORWARDED.items():
    setattr(PerWorker, f"__{_name}__", _forward(_action))
