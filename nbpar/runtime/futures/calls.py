"""This module defines the calls of an executor or a pool, their futures and their scheduler."""

import concurrent.futures
import contextlib
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.protocol import RankInfo
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.runtime.run.chunk import Chunk
from nbpar.runtime.run.events import Reply, WorkerLost
from nbpar.runtime.run.feed import SHORT, Feed
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.worker_group import WorkerGroup
from nbpar.runtime.run.worker_handle import Phase, WorkerHandle
from nbpar.runtime.worker.call_runner import CallRequest, PoolRank
from nbpar.transfer.sender import Sender
from nbpar.transfer.standalone import StandaloneMessage

INTERRUPTED = "The call was stopped, because its cell was interrupted."
#: A worker's last call, which is not the user's, has this index. No other call gets that far.
_LAST_CALL = 1 << 40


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


class WorkerRoster:
    """This is told which workers serve a pool. This base class serves an executor, and is inert."""

    #: A worker calls this when its work is over. A true result means that it cannot be used again.
    finish: Callable[[], bool] | None = None

    def prepare(self, rank: int) -> Any:
        """Return the `PoolRank.setting` for the next worker of a rank."""

    def joined(self, handle: WorkerHandle) -> None:
        """Note that a worker has taken the place that was prepared."""

    def left(self, handle: WorkerHandle, *, cleanly: bool) -> None:
        """Note that a worker no longer serves the pool."""


class CallFeed(Feed):
    """This is a feed of calls. Any thread may add to `waiting`, but only the run's takes."""

    def __init__(self) -> None:
        super().__init__([iter(())])
        self.waiting: deque[Call] = deque()
        self.running: dict[int, Call] = {}
        self.roster = WorkerRoster()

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
        if index == _LAST_CALL:
            return "its finalizers"
        call = self.running.get(index)  # The monitor's thread may ask after the call has ended.
        return f"call {index} ({item.name}{call.items if call else ''})"


class CallScheduler(ItemScheduler):
    """This gives each idle worker one call, and passes each outcome to its future at once."""

    may_shrink = False  # A call may not be safe to repeat, and a pool has a size that code can see.

    def __init__(self, calls: CallFeed, calls_per_worker: int | None) -> None:
        super().__init__(calls, collect=True)
        self._calls, self._calls_per_worker = calls, calls_per_worker or float("inf")
        self._unfinished: list[Future] = []
        self._roster = calls.roster
        self._ranks: dict[int, PoolRank] = {}
        #: By rank, the latest handle that the roster has been told of.
        self._known: dict[int, WorkerHandle] = {}
        self._finished: set[WorkerHandle] = set()

    def rank_info(self, number: int, size: int) -> RankInfo:
        # Code for a pool picks a GPU by its worker's number, so the GPUs keep their order.
        rank = self._ranks[number] = PoolRank(siblings=size)
        rank.setting = self._roster.prepare(number)
        return rank

    def start(self, workers: WorkerGroup) -> None:
        super().start(workers)
        self._note_new_workers()

    def _note_new_workers(self) -> None:
        for handle in self._workers.handles:
            if (earlier := self._known.get(handle.rank)) is not handle:
                if earlier:  # If it died while it was idle, the driver has replaced it by itself.
                    self._roster.left(earlier, cleanly=False)
                    self._ranks[handle.rank].setting = self._roster.prepare(handle.rank)
                self._known[handle.rank] = handle
                self._roster.joined(handle)

    def dispatch(self) -> None:
        for handle in self._workers.handles:
            index = handle.chunk.start if handle.chunk else _LAST_CALL
            if index != _LAST_CALL and self._calls.running[index].interrupted:
                self._workers.dismiss(handle)
                self._calls.running.pop(index).future.settle(NbparError(INTERRUPTED))
            elif handle.phase is Phase.IDLE and handle.chunks_done >= self._calls_per_worker:
                self._retire(handle)
        for handle in self._workers.having(Phase.GONE):
            self._ranks[handle.rank].setting = self._roster.prepare(handle.rank)
        super().dispatch()
        self._note_new_workers()

    def _retire(self, handle: WorkerHandle) -> None:
        if self._roster.finish and handle not in self._finished:
            self._send_last_call(handle)
        else:
            self._dismiss_finished(handle)

    def _send_last_call(self, handle: WorkerHandle) -> None:
        self._finished.add(handle)
        message = StandaloneMessage.write((self._roster.finish, (), {}), SEGMENT_CACHE)
        chunk = Chunk(_LAST_CALL, [CallRequest("finish", message, None)])
        self._workers.send_chunk(handle, chunk, math.inf)

    def _dismiss_finished(self, handle: WorkerHandle) -> None:
        self._finished.discard(handle)
        self._roster.left(handle, cleanly=True)
        self._workers.dismiss(handle)

    def finish_workers(self) -> bool:
        """Give each idle worker its last call, and return whether any has still to answer one."""
        for handle in self._workers.having(Phase.IDLE):
            if handle not in self._finished:
                self._send_last_call(handle)
        return bool(self._workers.having(Phase.LOADING, Phase.BUSY))

    def handle(self, events: Sequence[Reply | WorkerLost]) -> None:
        for event in events:
            if not (event.chunk and event.chunk.start == _LAST_CALL):
                super().handle([event])
            elif isinstance(event, Reply) and self._unpack(event, _LAST_CALL)[0] != [(False,)]:
                self._dismiss_finished(event.handle)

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
