"""Stand-ins for handles that each process must open for itself."""

from __future__ import annotations

import contextlib
import operator
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

from nbpar.transfer.mutations import fingerprint

_stand_ins: weakref.WeakValueDictionary[int, PerWorker] = weakref.WeakValueDictionary()
#: What a worker has opened, kept between runs: by token, the factory's fingerprint and handle.
_opened: dict[str, tuple[bytes | None, object, Any]] = {}
_inherited: list[object] = []
_state: dict[str, Any] = {"lock": threading.RLock(), "run": object()}


def _after_fork() -> None:
    _inherited.append(dict(_opened))  # Closing the parent's handles here could corrupt its files.
    _opened.clear()
    _state["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def tokens_in_use() -> list[str]:
    return [stand_in._nbpar_token for stand_in in list(_stand_ins.values())]


def close_all_but(tokens: list[str]) -> None:
    """Begin a run: drop the handles whose stand-ins the notebook no longer has."""
    _state["run"] = object()
    for token in _opened.keys() - set(tokens):
        del _opened[token]


def flush_all() -> None:
    """End a run. An idle worker is killed, not asked to exit, so nothing may stay in a buffer."""
    for _, _, handle in list(_opened.values()):
        if hasattr(type(handle), "flush"):
            with contextlib.suppress(ValueError):  # It is closed.
                handle.flush()


class PerWorker:
    """Opens its handle on first use in each process, and then acts as that handle."""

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
            weakref.finalize(self, _opened.pop, self._nbpar_token, None).atexit = False

    def __reduce__(self) -> Any:
        # As state, because the factory often refers back to the object that holds the stand-in.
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
        with _state["lock"]:
            own = os.getpid(), _open(stand_in._nbpar_token, stand_in._nbpar_factory)
        object.__setattr__(stand_in, "_nbpar_own", own)
    return own[1]


def _open(token: str, factory: Callable[[], Any]) -> Any:
    """Reuse an earlier run's handle only if the factory, with all that it reads, is the same."""
    before, run, handle = _opened.get(token, (None, None, None))
    if run is not _state["run"]:
        now = fingerprint(factory)
        if now is None or now != before:
            _opened.pop(token, None)
            del handle  # Close the old one first: it may hold a lock on the file.
            handle = factory()
        _opened[token] = now, _state["run"], handle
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
