"""This module keeps a KeyboardInterrupt from being lost, or leaving short bookkeeping half done."""

import contextlib
import operator
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from nbpar.system.finalizers import repeat_dropped_interrupts

repeat_dropped_interrupts()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Deliver an interrupt after the block, which must be short."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[int] = []
    try:
        signal.signal(signal.SIGINT, lambda number, _: caught.append(number))
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, None)


class SafeCondition(threading.Condition):
    """This is a condition whose lock an interrupt cannot leave held.

    The stock class takes and gives up its lock in Python code, where an interrupt can land. This
    one hands a `with` block the lock's own methods, which are written in C.
    """

    _waiters: Any

    if not TYPE_CHECKING:
        __enter__ = property(operator.attrgetter("_lock.__enter__"))
        __exit__ = property(operator.attrgetter("_lock.__exit__"))

    def wait(self, timeout: float | None = None) -> bool:
        """Wait for a notification. A reentrant lock must be held only once."""
        waiter = threading.Lock()
        waiter.acquire()
        self._waiters.append(waiter)
        try:
            self.release()
            return self._sleep(waiter, timeout)
        finally:
            self.acquire()
            with contextlib.suppress(ValueError):
                self._waiters.remove(waiter)

    def _sleep(self, waiter: threading.Lock, timeout: float | None) -> bool:
        return waiter.acquire(timeout=-1 if timeout is None else max(0.0, timeout))
