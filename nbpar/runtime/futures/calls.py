"""The calls that an executor or a pool has taken, and their futures."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import reprlib
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbpar.runtime.common import background, interrupts
from nbpar.runtime.run import failures
from nbpar.runtime.run.chunking import Chunk, Feed
from nbpar.runtime.worker.call_runner import Request
from nbpar.transfer.sender import Sender

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 70


class Future(concurrent.futures.Future[Any]):
    """Waiting for it gives the cell its chance to draw the dashboard."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = background.Condition(threading.RLock())

    def result(self, timeout: float | None = None) -> Any:
        try:
            with failures.hidden_frames():
                if (error := self.exception(timeout)) is not None:
                    raise error  # The stock method would take a falsy exception for a success.
                return super().result(0)
        finally:
            # The exception's traceback would hold the future, which holds the exception.
            self = error = None  # type: ignore[assignment]

    def exception(self, timeout: float | None = None) -> BaseException | None:
        background.tick()
        return super().exception(timeout)

    def cancel(self) -> bool:
        with interrupts.deferred():  # Halfway through, it would never wake those who wait.
            return super().cancel()

    def settle(self, outcome: Any) -> None:
        """``outcome`` is an exception, or a result as `Server` wraps it."""
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome[0])


class Batch:
    """The calls that one cell has submitted. They stop if that cell is interrupted."""

    interrupted = False

    def interrupt(self) -> None:
        self.interrupted = True


def describe(items: Sequence[Any]) -> str:
    """Only plain items are named: this is done for every call, in case it fails."""
    ends = [
        item[0] if type(item) is tuple and len(item) == 1 else item
        for item in (items[0], items[-1])
    ]
    if not all(isinstance(item, (str, int, float, os.PathLike)) for item in ends):
        return ""
    try:
        first, last = map(_SHORT.repr, ends)
    except ValueError:  # an int with too many digits to print
        return ""
    return (
        f" on {first}"
        if len(items) == 1
        else f" on one of {len(items):,} items, from {first} to {last}"
    )


class Call(NamedTuple):
    future: Future
    request: Request
    batch: Batch | None
    #: For a part of a map, what `describe` said of it.
    items: str

    @property
    def interrupted(self) -> bool:
        return self.batch is not None and self.batch.interrupted


class Calls(Feed):
    """Any thread may add to `waiting`. Only the run's thread takes from it."""

    def __init__(self) -> None:
        super().__init__([iter(())])
        self.waiting: deque[Call] = deque()
        self.running: dict[int, Call] = {}

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if (call := self._next()) is None:
            return None
        self.running[self.drawn] = call
        self.drawn += 1
        return Chunk(self.drawn - 1, [call.request])

    def take_all(self) -> list[Future]:
        """The futures of every call that has no result yet, and was not cancelled."""
        calls = [*self.running.values(), *iter(self._next, None)]
        self.running.clear()
        return [call.future for call in calls]

    def _next(self) -> Call | None:
        with contextlib.suppress(IndexError):
            while True:
                call = self.waiting.popleft()
                if call.interrupted:
                    call.future.cancel()
                if call.future.set_running_or_notify_cancel():
                    return call
        return None

    def name(self, index: int, item: Any) -> str:
        call = self.running.get(index)  # The monitor's thread may ask late.
        return f"call {index} ({item.name}{call.items if call else ''})"
