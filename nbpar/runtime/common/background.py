"""Runs that have a thread of their own: processes, pools and executors.

Whenever the user's code waits for one of them it calls `tick`, which is the cell's chance to
draw the dashboard and to receive a guard's error.
"""

from __future__ import annotations

import contextvars
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from . import interrupts

_SLICE = 0.2


@dataclass
class _State:
    #: The context of the cell that last had to do with a background run. Output goes there.
    context: contextvars.Context = field(default_factory=contextvars.Context)
    #: Each is called in the main thread, while it waits.
    viewers: list[Callable[[], None]] = field(default_factory=list)
    #: What stops each thing that the current cell has started, should it be interrupted.
    interruptible: list[weakref.WeakMethod[Callable[[], None]]] = field(default_factory=list)
    alarms: list[BaseException] = field(default_factory=list)


state = _State()


def note_cell() -> bool:
    """Send later output to the running cell, if this is its thread."""
    if is_main := threading.current_thread() is threading.main_thread():
        state.context = contextvars.copy_context()
    return is_main


def on_interrupt(stop: Callable[[], None]) -> None:
    """Call this bound method if the running cell is interrupted. Its object is not kept alive."""
    if state.viewers and not is_armed(stop):
        living = [reference for reference in state.interruptible if reference()]
        state.interruptible = [*living, weakref.WeakMethod(stop)]


def is_armed(stop: Callable[[], None]) -> bool:
    """Whether the running cell has passed it to `on_interrupt`."""
    return weakref.WeakMethod(stop) in state.interruptible


def tick() -> None:
    if not note_cell():
        return
    if state.alarms:
        first, state.alarms = state.alarms[0], []
        raise first
    for viewer in state.viewers:
        viewer()


def wait(ready: Callable[[float], object], timeout: float | None) -> bool:
    """Wait in slices, with a `tick` before each. ``ready(seconds)`` waits for one slice."""
    deadline = None if timeout is None else time.monotonic() + timeout
    while True:
        tick()
        left = _SLICE if deadline is None else max(0.0, deadline - time.monotonic())
        if ready(min(left, _SLICE)):
            if state.alarms:
                tick()
            return True
        if deadline is not None and left <= _SLICE:
            return False


class Condition(interrupts.Condition):
    """Ticks while it waits."""

    def _sleep(self, waiter: threading.Lock, timeout: float | None) -> bool:
        return wait(lambda seconds: waiter.acquire(timeout=seconds), timeout)


class Event(threading.Event):
    """Ticks whenever it is waited for, and is safe to interrupt."""

    def __init__(self) -> None:
        super().__init__()
        self._cond = Condition(threading.Lock())

    def wait(self, timeout: float | None = None) -> bool:
        tick()
        return super().wait(timeout)
