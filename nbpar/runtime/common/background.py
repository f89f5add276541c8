"""This module links the running cell with the runs that have threads of their own.

Processes, pools and executors are such background runs. Only the cell's thread can draw their
dashboard or raise their errors. So whenever the user's code waits for one of them, it calls `tick`.
"""

import contextvars
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from . import interrupts

_TICK_SECONDS = 0.2


@dataclass
class _CellLink:
    #: The context of the cell that last used a background run. Their output goes to that cell.
    context: contextvars.Context = field(default_factory=contextvars.Context)
    #: These draw the dashboard. There are none outside a Jupyter kernel.
    viewers: list[Callable[[], None]] = field(default_factory=list)
    #: If the running cell is interrupted, these stop the work that it started.
    stoppers: list[weakref.WeakMethod[Callable[[], None]]] = field(default_factory=list)
    #: The guards' errors that no caller has received yet.
    errors: list[BaseException] = field(default_factory=list)


CELL = _CellLink()


def follow_cell() -> bool:
    """If this is the cell's thread, send later output to the running cell, and return True."""
    if is_main := threading.current_thread() is threading.main_thread():
        CELL.context = contextvars.copy_context()
    return is_main


def on_interrupt(stop: Callable[[], None]) -> None:
    """Call this bound method if the running cell is interrupted. Its object is not kept alive."""
    if CELL.viewers and not is_called_on_interrupt(stop):
        living = [reference for reference in CELL.stoppers if reference()]
        CELL.stoppers = [*living, weakref.WeakMethod(stop)]


def is_called_on_interrupt(stop: Callable[[], None]) -> bool:
    return weakref.WeakMethod(stop) in CELL.stoppers


def tick() -> None:
    """In the cell's thread, raise a guard's error if there is one, or else draw the dashboard."""
    if not follow_cell():
        return
    if CELL.errors:
        first, CELL.errors = CELL.errors[0], []
        raise first
    for viewer in CELL.viewers:
        viewer()


def wait(ready: Callable[[float], object], timeout: float | None) -> bool:
    """Call `tick` and ``ready(seconds)`` in turn, until that is true or the time is up."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        tick()
        left = _TICK_SECONDS if deadline is None else max(0.0, deadline - time.monotonic())
        if ready(min(left, _TICK_SECONDS)):
            if CELL.errors:
                tick()
            return True
        if deadline is not None and left <= _TICK_SECONDS:
            return False


class TickingCondition(interrupts.SafeCondition):
    """This is a condition that calls `tick` while it waits."""

    def _sleep(self, waiter: threading.Lock, timeout: float | None) -> bool:
        return wait(lambda seconds: waiter.acquire(timeout=seconds), timeout)


class TickingEvent(threading.Event):
    """This is an event that calls `tick` whenever it is waited for, and is safe to interrupt."""

    def __init__(self) -> None:
        super().__init__()
        self._cond = TickingCondition(threading.Lock())

    def wait(self, timeout: float | None = None) -> bool:
        tick()
        return super().wait(timeout)


class RunThread(threading.Thread):
    """This is the thread of a background run."""

    def __init__(self, target: Callable[[], None], name: str) -> None:
        super().__init__(target=target, name=name, daemon=True)
        #: This is set when the run has ended. Waiting for it keeps the dashboard live.
        self.ended = TickingEvent()

    def run(self) -> None:
        try:
            super().run()
        finally:
            self.ended.set()
