"""This is the scheduling policy for a map: any worker may run any item, in chunks.

`chunk_sizer` says how long a chunk is. Items can still turn slow in the middle of one. So each chunk
has a time limit, after which its worker starts no further item. When the status page shows that a
worker is on one item past that limit, the rest of its chunk goes to other workers without any message.

One hole remains. A worker sends its results only at the end of a chunk, so if it dies, the items
that it had finished run again.
"""

import contextlib
import heapq
import math
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from nbpar.errors import ForkBombError, TransferError, add_note
from nbpar.runtime.common.protocol import ChunkOutcome, RankInfo
from nbpar.runtime.common.status_page import Stage
from . import failures
from .chunk import Chunk
from .chunk_sizer import ChunkCost, ChunkSizer
from .events import Reply, WorkerLost
from .failed_call import FailedCall, FailureListener
from .feed import Feed
from .poller import CLOCK_SECONDS
from .scheduler import Scheduler
from .worker_handle import Phase, WorkerHandle

#: An item that was running on this many hosts when each was lost is taken to be the cause.
_HOSTS_LOST = 3


class ItemScheduler(Scheduler):
    """This hands out a feed's items in chunks, and retries or collects the ones that fail."""

    noun, progress_words = "item", "items"
    many_per_worker = splits_generators = may_shrink = True

    def __init__(
        self,
        feed: Feed,
        *,
        lazy: bool = False,
        collect: bool = False,
        retries: int = 0,
        holds_results: bool = True,
        on_failure: FailureListener | None = None,
    ) -> None:
        super().__init__(feed)
        self.lazy, self.collect, self.retries = lazy, collect, retries
        self.holds_results, self.on_failure = holds_results and not lazy, on_failure
        #: A heap of the chunks to send again, as (start, id, most items to send at once, chunk).
        self._to_resend: list[tuple[int, int, float, Chunk]] = []
        self._tries: Counter[int] = Counter()
        self._hosts_lost: Counter[int] = Counter()
        #: The lowest index that has failed. No item from there on is sent.
        self._stop = math.inf
        self._sizer = ChunkSizer()
        #: This is when to look for slow items next, if results keep coming.
        self._look_at = 0.0
        #: By rank, what it took to send the chunk that the worker has.
        self._sent: dict[int, ChunkCost] = {}

    def workers_wanted(self, count: int) -> tuple[int, int]:
        calls = math.ceil((self.feed.length or 0) / self.feed.items_per_call)
        return min(count, calls or count), 1

    def rank_info(self, number: int, size: int) -> RankInfo:
        return RankInfo(siblings=size, gpu_shift=number)

    def is_over(self) -> bool:
        if not self.errors and (self._has_fresh_items() or self._to_resend):
            return False
        busy = self._workers.having(Phase.BUSY)
        if not self.errors:
            return not busy
        reached = self._has_reached_failure()
        # An imap owes its reader every result before the failed one, however long that takes.
        late = time.monotonic() > self._deadline
        return (reached and not busy) or (late and (reached or not self.lazy))

    def _has_reached_failure(self) -> bool:
        """Return whether the results that are owed before the error have been handed over."""
        return self._next_index >= self._stop

    def _has_next_block(self) -> bool:
        return self._next_index in self._blocks

    def _is_one_call(self, chunk: Chunk) -> bool:
        return len(chunk.items) <= self.feed.items_per_call

    def raise_failure(self) -> None:
        if self.errors:
            error = self.errors[first := min(self.errors)]
            alike, *others = failures.group_alike(self.errors, first)
            if len(alike) > 1:
                add_note(error, f"Also raised on {self.feed.name_several(self.noun, alike[1:])}.")
            self._note_other_errors(error, others)
            raise error
        if self.feed.error:
            raise self.feed.error

    def dispatch(self) -> None:
        has_items = self._to_resend or self._has_fresh_items()
        idle = self._workers.having(Phase.IDLE) if has_items else []
        for at, handle in enumerate(idle):
            if self._workers.gpu_limit.admits(handle.rank):
                self._give_chunk(handle, len(idle) - at - 1)
        if self._has_more() and (gone := self._workers.having(Phase.GONE, Phase.DONE)):
            self._workers.replace(gone)

    def _has_more(self) -> bool:
        if self._to_resend:
            return self._can_resend()
        return self._has_fresh_items() and not self.errors

    def _has_fresh_items(self) -> bool:
        return not self.feed.exhausted

    def _can_resend(self) -> bool:
        return bool(self._to_resend) and self._to_resend[0][0] < self._stop

    def _give_chunk(self, handle: WorkerHandle, others_waiting: int) -> None:
        feed = self.feed
        while chunk := self._next_chunk(handle):
            left = math.inf if feed.length is None or self.lazy else feed.length - feed.taken
            is_last = not self._to_resend and left <= others_waiting * feed.items_per_call
            if self._send(handle, chunk, self._sizer.time_limit, last=is_last):
                return

    def _send(self, handle: WorkerHandle, chunk: Chunk, time_limit: float, *, last: bool) -> bool:
        """Send a chunk, and return whether its items could be pickled."""
        keep_going, chunk.tries = self.collect or self.retries > 0, self._tries[chunk.start]
        try:
            self._sent[handle.rank] = self._workers.send_chunk(
                handle, chunk, time_limit, keep_going=keep_going, last=last
            )
        except TransferError as error:
            if self._is_one_call(chunk):
                self._fail(chunk, chunk.start, error, handle.rank)
            else:
                self._put_back(chunk, len(chunk.items) // 2)
            return False
        return True

    def _share(self) -> int | None:
        """Return how many items are left for each worker, if that is known."""
        length = self.feed.length
        return None if length is None else (length - self.done) // self._workers.size

    def _next_chunk(self, handle: WorkerHandle) -> Chunk | None:
        feed, size = self.feed, self._sizer.size(self._share())
        if self._can_resend():
            _, _, largest, chunk = heapq.heappop(self._to_resend)
            cut = chunk.start + feed.whole_calls(min(size, largest))
            self._put_back(chunk.part(cut, chunk.end), largest)
            return chunk.part(chunk.start, cut)
        return self._fresh_chunk(handle, size)

    def _fresh_chunk(self, handle: WorkerHandle, size: int) -> Chunk | None:
        """Return at most ``size`` items that have not been sent before."""
        workers, feed = self._workers.size, self.feed
        if feed.is_slow and self._has_next_block():
            return None
        if self.lazy:
            # The read-ahead starts small, and grows only with what the reader has taken.
            least = 4 * workers * feed.items_per_call
            window = max(least, min(self._next_index, 4 * workers * size))
            size = min(size, window // workers, self._next_index + window - feed.taken)
        if size <= 0 or self.errors:
            return None
        return feed.take(feed.whole_calls(size), self._workers.sender)

    def _put_back(self, chunk: Chunk, largest: float = math.inf) -> None:
        """Queue a chunk to be sent again, in parts of at most ``largest`` items."""
        if chunk.items:
            heapq.heappush(self._to_resend, (chunk.start, id(chunk), largest, chunk))

    def handle(self, events: Sequence[Reply | WorkerLost]) -> None:
        for event in events:
            assert event.chunk
            if isinstance(event, Reply):
                self._take_results(event, event.chunk)
            else:
                self._recover(event, event.chunk)
        if not events or time.monotonic() > self._look_at:
            self._look_at = time.monotonic() + CLOCK_SECONDS
            self._take_back_waiting_items()

    def take_back(self, chunk: Chunk) -> None:
        self._put_back(chunk)

    def _take_back_waiting_items(self) -> None:
        """Queue again the items behind a slow one. Their worker will not start them."""
        for handle in self._workers.having(Phase.BUSY):
            chunk, status, now = handle.chunk, handle.status, handle.status.now()
            is_running = not status.is_loading and status.stage == Stage.RUNNING
            if chunk is None or self._is_one_call(chunk) or not is_running:
                continue
            handle.running_at = handle.running_at or status.now()
            overdue = now - handle.running_at > 1.5 * handle.time_limit
            if overdue and (cut := status.item + self.feed.items_per_call) < chunk.end:
                handle.chunk = chunk.part(chunk.start, cut)
                self._put_back(chunk.part(cut, chunk.end))
                self._sizer.note_slow_item()

    def _recover(self, lost: WorkerLost, chunk: Chunk) -> None:
        index, host_lost = lost.item, lost.handle.worker.lost
        self._hosts_lost[index] += host_lost
        if lost.excused or (host_lost and self._hosts_lost[index] < _HOSTS_LOST):
            self._put_back(chunk)
        elif lost.stage == Stage.RUNNING or self._is_one_call(chunk):
            # The results that the worker had not yet sent were lost with it.
            call = self.feed.call_range(chunk, index)
            self._put_back(chunk.part(chunk.start, call.start))
            self._put_back(chunk.part(call.stop, chunk.end))
            self._fail(chunk, index, lost.error, None)
        else:
            self._put_back(chunk, 1)  # Sending one at a time will show which item it was.

    def _take_results(self, reply: Reply, chunk: Chunk) -> None:
        outcome: ChunkOutcome = reply.message.body
        began = time.perf_counter()
        results, errors = self._unpack(reply, chunk.start)
        unpack_seconds = time.perf_counter() - began
        if outcome.gpu_failed:
            self._workers.dismiss(reply.handle)
            if outcome.done > self.feed.items_per_call:
                results = []  # The other items' results may have been lost with the GPU.
        if not results:
            if self._is_one_call(chunk):
                self._fail(chunk, chunk.start, errors[chunk.start], reply.handle.rank)
            else:
                self._put_back(chunk, 1)
            return
        start, end = chunk.start, chunk.start + outcome.done
        self._put_back(chunk.part(end, chunk.end))
        for index in sorted(errors):
            if (call := self.feed.call_range(chunk, index)).start > start:
                self._finish(start, results[start - chunk.start : call.start - chunk.start])
            if call.start >= start:  # If not, another result of its batch has failed too.
                self._fail(chunk, index, errors[index], reply.handle.rank)
            start = call.stop
        if end > start:
            self._finish(start, results[start - chunk.start :])
        if sent := self._sent.pop(reply.handle.rank, None):
            nbytes = sent.nbytes + reply.message.payloads[0].nbytes
            cost = sent._replace(nbytes=nbytes, seconds=sent.seconds + unpack_seconds)
            workers, warm = self._workers.size, reply.handle.chunks_done > 1
            if self._has_more():
                self._sizer.note(cost, outcome, workers, warm=warm, share=self._share())

    def _fail(self, chunk: Chunk, index: int, error: BaseException, rank: int | None) -> None:
        """Retry a call, collect its error or end the run. A crash's error needs no ``rank``."""
        if isinstance(error, ForkBombError):
            raise error  # It comes from a run inside the worker, and must stop all.
        call = self.feed.call_range(chunk, index)
        self._tries[index := call.start] += 1
        if self._tries[index] <= self.retries and not isinstance(error, TransferError):
            self._put_back(chunk.part(index, call.stop))
            return
        name = self.feed.name_call(chunk, index)
        if rank is not None:
            add_note(error, f"Raised on {name}, in worker {rank}.")
        if (tries := self._tries.pop(index)) > 1:
            add_note(error, f"The item was tried {tries} times.")
        if self.on_failure:
            self.on_failure(self._failed_call(chunk.part(index, call.stop), name, error, tries - 1))
        if self.collect:
            self.failed += len(call)
            self._finish(index, [error] * len(call))
            return
        self._end_with(index, error)
        self._stop = min(self._stop, index)
        for busy in self._workers.having(Phase.BUSY):
            if busy.chunk and busy.chunk.start > index:
                busy.status.cancelled = 1

    def _failed_call(self, call: Chunk, name: str, error: BaseException, tries: int) -> FailedCall:
        items = call.items
        if call.snapshots:  # The iterator may have changed these items since.
            with contextlib.suppress(TransferError):
                items = call.copied_items(self._workers.sender)
        return FailedCall(call.start, items, name, error, tries, self._workers.notebook_seeds)


class UnorderedScheduler(ItemScheduler):
    """This hands over results as they finish. Its `_next_index` counts those handed over."""

    def next_block(self) -> tuple[int, list[Any]] | None:
        if not self._blocks:
            return None
        block = self._blocks.pop(start := next(iter(self._blocks)))
        self._next_index += len(block)
        return start, block

    def _has_reached_failure(self) -> bool:
        return True

    def _has_next_block(self) -> bool:
        return bool(self._blocks)
