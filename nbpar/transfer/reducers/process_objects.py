"""Lets `multiprocessing`'s pipes, locks and shared values travel, with their descriptors.

They agree to be pickled only while a process is being started, and hand their descriptors to
whatever is starting it. `Departure` plays that part.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbpar import system
from nbpar.transfer.objects.type_checks import loaded_classes
from nbpar.transfer.payload import current_unpacker

_PACKAGES = ("multiprocessing", "multiprocess")


class Carried:
    """A handle in the payload's list."""

    def __init__(self, handle: system.Handle) -> None:
        handles = _departing.get().handles
        self._index = len(handles)
        handles.append(handle)

    def __reduce__(self) -> Any:
        return _arrived, (self._index,)


def _arrived(index: int) -> system.Handle:
    return current_unpacker.get().handles[index]


class _Number:
    """Arrives as a descriptor of the receiver's own."""

    def __init__(self, value: int) -> None:
        self._carried = Carried(system.copy_handle(value))

    def __reduce__(self) -> Any:
        return _own_number, (self._carried,)


def _own_number(handle: system.Handle) -> int:
    return system.copy_handle(handle.value).detach()


class _Detachable:
    def __init__(self, value: Any) -> None:
        self._value = value

    def detach(self) -> Any:
        return self._value


class Departure:
    DupFd = _Detachable

    def __init__(self, handles: list[system.Handle]) -> None:
        self.handles = handles

    def duplicate_for_child(self, value: int) -> _Number:
        return _Number(value)


_departing: ContextVar[Departure] = ContextVar("departing")


def depart(handles: list[system.Handle], dump: Callable[[], None]) -> None:
    """Not a context manager, whose exit an interrupt can skip. Every stock queue would then fail."""
    loaded: list[Any] = [sys.modules.get(f"{name}.context") for name in _PACKAGES]
    # Another thread may be halfway through importing one.
    contexts = [module for module in loaded if hasattr(module, "set_spawning_popen")]
    before = _departing.get(None), [context.get_spawning_popen() for context in contexts]

    def become(departure: Any, popens: list[Any]) -> None:
        for context, popen in zip(contexts, popens, strict=True):
            context.set_spawning_popen(popen)
        _departing.set(departure)

    try:
        become(departure := Departure(handles), [departure] * len(contexts))
        dump()
    finally:
        try:  # Not in a helper, which could be interrupted on its way in.
            become(*before)
        except KeyboardInterrupt:
            become(*before)
            raise


def _reduce_pipe(end: Any) -> Any:
    """Windows's own reducer has the receiver close a handle in the sender. A second receiver
    would close whatever has that number by then."""
    return type(end), (_Number(end.fileno()), end.readable, end.writable)


def reducer_for(kind: type, *, sockets: bool) -> Any:
    """``sockets`` is off for captured data: workers that share a client's socket garble it."""
    module = str(kind.__module__).partition(".")[0]
    if module in ("builtins", "functools", "torch") or (kind is socket.socket and not sockets):
        return None
    for name in _PACKAGES:
        pickler = getattr(sys.modules.get(f"{name}.reduction"), "ForkingPickler", None)
        if pickler and (reducer := pickler._extra_reducers.get(kind)):
            pipe = loaded_classes(f"{name}.connection", "PipeConnection")
            return _reduce_pipe if issubclass(kind, pipe) else reducer
    return None
