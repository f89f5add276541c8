"""This module defines nbpar's `multiprocessing` context, which makes all the other objects."""

from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from typing import Any

from . import connections, locks, process_main, queues


class Process(BaseProcess):
    """This is a process that is one of nbpar's workers, so its target may be defined in a cell."""

    _start_method = None
    _after_fork = staticmethod(process_main.after_fork)

    @staticmethod
    def _Popen(process: Any) -> Any:
        from .popen import Popen

        return Popen(process)


class Context(BaseContext):
    """This is nbpar's context. Its start method is "spawn", since a process inherits nothing."""

    _name = "spawn"
    Process = Process

    def __reduce__(self) -> Any:
        return get_context, ()

    def get_context(self, method: Any = None) -> Any:
        return self if method in (None, "spawn", "forkserver") else super().get_context(method)

    def Pipe(self, duplex: bool = True) -> Any:
        return connections.pipe(duplex)

    def Lock(self) -> Any:
        return locks.Lock()

    def RLock(self) -> Any:
        return locks.RLock()

    def Semaphore(self, value: int = 1) -> Any:
        return locks.Semaphore(value)

    def BoundedSemaphore(self, value: int = 1) -> Any:
        return locks.BoundedSemaphore(value)

    def Queue(self, maxsize: int = 0) -> Any:
        return queues.Queue(maxsize, ctx=self)

    def JoinableQueue(self, maxsize: int = 0) -> Any:
        return queues.JoinableQueue(maxsize, ctx=self)

    def SimpleQueue(self) -> Any:
        return queues.SimpleQueue(ctx=self)

    def Pool(self, *args: Any, **kwargs: Any) -> Any:
        from .pool import Pool

        return Pool(*args, **kwargs, context=self)

    def Manager(self) -> Any:
        from . import managers

        return managers.start_new(self)


_CONTEXT = Context()


def get_context() -> Context:
    return _CONTEXT
