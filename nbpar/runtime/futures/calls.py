"""This module defines the calls of an executor or a pool, their futures and their scheduler."""

import concurrent.futures
import contextlib
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.runtime.run.feed import SHORT, Chunk, Feed
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.worker_handle import Phase
from nbpar.runtime.worker.call_runner import CallRequest
from nbpar.transfer.sender import Sender

INTERRUPTED = "The call was stopped, because its cell was interrupted."


class Future(concurrent.futures.Future[Any]):
    """This is a future that lets the cell draw the dashboard while it waits."""

    def __init__(self) -> None:
        super().__init__()
        self._condition = background.TickingCondition(threading.RLock())

    def result(self, timeout: float | None = None) -> Any:
        try:
            with hidden_frames():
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
        with interrupts.deferred():  # If it stopped halfway, it would never wake those who wait.
            return super().cancel()

    def settle(self, outcome: Any) -> None:
        """Finish with an exception, or with a result in the tuple that `CallRunner` put it in."""
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome[0])


class CellCalls:
    """This stands for one cell's calls, which stop if that cell is interrupted."""

    interrupted = False

    def interrupt(self) -> None:
        self.interrupted = True


def describe_items(items: Sequence[Any]) -> str:
    """Name a call's items for an error. This is done for every call, so only for plain items."""
    ends = [
        end[0] if type(end) is tuple and len(end) == 1 else end for end in (items[0], items[-1])
    ]
    if not all(isinstance(item, (str, int, float, os.PathLike)) for item in ends):
        return ""
    try:
        first, last = map(SHORT.repr, ends)
    except ValueError:  # An int can have too many digits to print.
        return ""
    if len(items) == 1:
        return f" on {first}"
    return f" on one of {len(items):,} items, from {first} to {last}"


class Call(NamedTuple):
    """This is one submitted call."""

    future: Future
    request: CallRequest
    cell: CellCalls | None
    #: If the call is a part of a map, this is what `describe_items` said of it.
    items: str

    @property
    def interrupted(self) -> bool:
        return self.cell is not None and self.cell.interrupted


class CallFeed(Feed):
    """This is a feed of calls. Any thread may add to `waiting`, but only the run's takes."""

    def __init__(self) -> None:
        super().__init__([iter(())])
        self.waiting: deque[Call] = deque()
        self.running: dict[int, Call] = {}

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if (call := self._next()) is None:
            return None
        self.running[self.taken] = call
        self.taken += 1
        return Chunk(self.taken - 1, [call.request])

    def take_all(self) -> list[Future]:
        """Remove every call, and return the futures that have no result and were not cancelled."""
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
        call = self.running.get(index)  # The monitor's thread may ask after the call has ended.
        return f"call {index} ({item.name}{call.items if call else ''})"


class CallScheduler(ItemScheduler):
    """This gives each idle worker one call, and passes each outcome to its future at once."""

    def __init__(self, calls: CallFeed, calls_per_worker: int | None) -> None:
        super().__init__(calls, collect=True)
        self._calls, self._calls_per_worker = calls, calls_per_worker or float("inf")
        self._unfinished: list[Future] = []

    def dispatch(self) -> None:
        for handle in self._workers.handles:
            if handle.chunk and self._calls.running[index := handle.chunk.start].interrupted:
                self._workers.dismiss(handle)
                self._calls.running.pop(index).future.settle(NbparError(INTERRUPTED))
            elif handle.phase is Phase.IDLE and handle.chunks_done >= self._calls_per_worker:
                self._workers.dismiss(handle)
        super().dispatch()

    def is_idle(self) -> bool:
        return len(self._workers.having(Phase.IDLE)) == self._workers.size

    def drop_calls(self) -> None:
        """Take every call out of the feed, because this run has failed and a new one may start."""
        self._unfinished = self._calls.take_all()

    def fail_dropped_calls(self, error: BaseException | None) -> None:
        for future in self._unfinished:
            future.settle(error)

    def _finish(self, start: int, results: list[Any]) -> None:
        self.done, self.result_bytes = self.done + 1, 0  # The future holds the result from here.
        self._calls.running.pop(start).future.settle(results[0])
