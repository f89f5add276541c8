"""This module lets `multiprocessing`'s pipes, locks and values travel with their descriptors.

They agree to be pickled only while a process is being started, and hand their descriptors to the
Popen object that starts it. `_FakePopen` plays that part.
"""

import socket
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from nbpar import system
from nbpar.transfer.objects.type_checks import loaded_classes
from nbpar.transfer.payload import current_unpacker

_PACKAGES = ("multiprocessing", "multiprocess")


class CarriedHandle:
    """This is a handle that travels in the payload's list of handles."""

    def __init__(self, handle: system.Handle) -> None:
        handles = _popen.get().handles
        self._index = len(handles)
        handles.append(handle)

    def __reduce__(self) -> Any:
        return _arrived, (self._index,)


def _arrived(index: int) -> system.Handle:
    return current_unpacker.get().handles[index]


class _Descriptor:
    """This is a descriptor that arrives as a new one, which the receiver owns."""

    def __init__(self, value: int) -> None:
        self._carried = CarriedHandle(system.copy_handle(value))

    def __reduce__(self) -> Any:
        return _own_descriptor, (self._carried,)


def _own_descriptor(handle: system.Handle) -> int:
    return system.copy_handle(handle.value).detach()


class _Detachable:
    def __init__(self, value: Any) -> None:
        self._value = value

    def detach(self) -> Any:
        return self._value


class _FakePopen:
    DupFd = _Detachable

    def __init__(self, handles: list[system.Handle]) -> None:
        self.handles = handles

    def duplicate_for_child(self, value: int) -> _Descriptor:
        return _Descriptor(value)


_popen: ContextVar[_FakePopen] = ContextVar("popen")


def dump_as_if_spawning(handles: list[system.Handle], dump: Callable[[], None]) -> None:
    """Call ``dump`` while `multiprocessing` believes that a process is being started.

    A context manager will not do: an interrupt can skip its exit, and stock queues would then fail.
    """
    loaded: list[Any] = [sys.modules.get(f"{name}.context") for name in _PACKAGES]
    # Another thread may be halfway through importing one.
    contexts = [module for module in loaded if hasattr(module, "set_spawning_popen")]
    before = _popen.get(None), [context.get_spawning_popen() for context in contexts]

    def install(ours: Any, popens: list[Any]) -> None:
        for context, popen in zip(contexts, popens, strict=True):
            context.set_spawning_popen(popen)
        _popen.set(ours)

    try:
        install(popen := _FakePopen(handles), [popen] * len(contexts))
        dump()
    finally:
        try:  # A helper for this could itself be interrupted on its way in.
            install(*before)
        except KeyboardInterrupt:
            install(*before)
            raise


def _reduce_pipe(end: Any) -> Any:
    """Reduce a Windows pipe. The stock reducer has the receiver close a handle in the sender, so a
    second receiver would close whatever has that number by then."""
    return type(end), (_Descriptor(end.fileno()), end.readable, end.writable)


def reducer_for(kind: type, *, sockets: bool) -> Any:
    """Return `multiprocessing`'s own reducer for a type, if it has one that is safe to use.

    ``sockets`` is off for captured data, since workers that share a client's socket garble it.
    """
    module = str(kind.__module__).partition(".")[0]
    if module in ("builtins", "functools", "torch") or (kind is socket.socket and not sockets):
        return None
    for name in _PACKAGES:
        pickler = getattr(sys.modules.get(f"{name}.reduction"), "ForkingPickler", None)
        if pickler and (reducer := pickler._extra_reducers.get(kind)):
            pipe = loaded_classes(f"{name}.connection", "PipeConnection")
            return _reduce_pipe if issubclass(kind, pipe) else reducer
    return None
