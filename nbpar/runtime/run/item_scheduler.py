"""This is the scheduling policy for a map: any worker may run any item, in chunks.

No one chunk size suits all work. Small chunks spend their time on messages, and large ones leave
workers idle at the end or behind a slow item. So the size is measured. The first chunks hold one
item. After each, the size moves towards as many items as take 20 ms, and it shrinks again near
the end of the input.

Items can still turn slow in the middle of a chunk. So each chunk has a time limit, after which
its worker starts no further item. When the status page shows that a worker is on one item past
that limit, the rest of its chunk goes to other workers without any message.

One hole remains. A worker sends its results only at the end of a chunk, so if it dies, the items
that it had finished run again.
"""

import heapq
import math
import time
from collections import Counter
from collections.abc import Sequence

from nbpar import units
from nbpar.errors import ForkBombError, TransferError, add_note
from nbpar.runtime.common.protocol import ChunkOutcome, RankInfo
from nbpar.runtime.common.status_page import Stage
from . import failures
from .feed import CHUNK_BYTES, Chunk, Feed
from .scheduler import Scheduler
from .worker_group import Reply, WorkerLost
from .worker_handle import Phase, WorkerHandle

#: The seconds of work to aim for in a chunk, and a chunk's time limit.
_CHUNK_SECONDS, _TIME_LIMIT = 0.02, 0.1
#: A chunk is at most this many times as long as one that has been measured.
_GROWTH = 8
#: A chunk's work should be this many times its overhead, and near the end at least this many.
_OVERHEADS, _FEWEST_OVERHEADS = 20, 4
#: An item that was running on this many hosts when each was lost is taken to be the cause.
_HOSTS_LOST = 3


class ItemScheduler(Scheduler):
    """This hands out a feed's items in chunks, and retries or collects the ones that fail."""

    noun, progress_words = "item", "items"
    many_per_worker = splits_generators = True

    def __init__(
        self, feed: Feed, *, lazy: bool = False, collect: bool = False, retries: int = 0
    ) -> None:
        super().__init__(feed)
        self.lazy, self.collect, self.retries = lazy, collect, retries
        #: A heap of the chunks to send again, as (start, id, most items to send at once, chunk).
        self._to_resend: list[tuple[int, int, float, Chunk]] = []
        self._tries: Counter[int] = Counter()
        self._hosts_lost: Counter[int] = Counter()
        #: The lowest index that has failed. No item from there on is sent.
        self._stop = math.inf
        self._chunk_size = self._smallest_size = 1
        self._item_bytes = 0.0
        #: This only grows, so it is never less than what a busy worker was told.
        self._time_limit = _TIME_LIMIT

    def workers_wanted(self, count: int) -> tuple[int, int]:
        return min(count, self.feed.length or count), 1

    def rank_info(self, number: int, size: int) -> RankInfo:
        return RankInfo(siblings=size)

    def is_over(self) -> bool:
        busy = self._workers.having(Phase.BUSY)
        if not self.errors:
            return self.feed.exhausted and not self._to_resend and not busy
        reached = self._next_index >= self._stop
        # An imap owes its reader every result before the failed one, however long that takes.
        late = time.monotonic() > self._deadline
        return (reached and not busy) or (late and (reached or not self.lazy))

    def raise_failure(self) -> None:
        if self.errors:
            error = self.errors[first := min(self.errors)]
            alike, *others = failures.group_alike(self.errors, first)
            if len(alike) > 1:
                add_note(error, f"Also raised on {units.numbered('item', alike[1:])}.")
            self._note_other_errors(error, others)
            raise error
        if self.feed.error:
            raise self.feed.error

    def dispatch(self) -> None:
        for handle in self._workers.having(Phase.IDLE):
            self._give_chunk(handle)
        more = self._can_resend() if self._to_resend else not (self.feed.exhausted or self.errors)
        if more and (gone := self._workers.having(Phase.GONE)):
            self._workers.replace(gone)

    def _can_resend(self) -> bool:
        return bool(self._to_resend) and self._to_resend[0][0] < self._stop

    def _give_chunk(self, handle: WorkerHandle) -> None:
        keep_going, send = self.collect or self.retries > 0, self._workers.send_chunk
        while chunk := self._next_chunk():
            try:
                nbytes = send(handle, chunk, self._time_limit, keep_going=keep_going)
            except TransferError as error:
                if len(chunk.items) > 1:
                    self._put_back(chunk, len(chunk.items) // 2)
                else:
                    self._fail(chunk, chunk.start, error, handle.rank)
            else:
                self._item_bytes = max(self._item_bytes / 2, nbytes / len(chunk.items))
                return

    def _next_chunk(self) -> Chunk | None:
        workers, feed = self._workers.size, self.feed
        size = min(self._chunk_size, max(1, int(CHUNK_BYTES / (self._item_bytes + 1))))
        if feed.length is not None:
            # Chunks get smaller towards the end, so that the workers finish together.
            share = (feed.length - self.done) // workers
            size = min(size, max(1, share // 4, min(self._smallest_size, share)))
        if self._can_resend():
            _, _, largest, chunk = heapq.heappop(self._to_resend)
            cut = chunk.start + int(min(size, largest))
            self._put_back(chunk.part(cut, chunk.end), largest)
            return chunk.part(chunk.start, cut)
        if self.lazy:
            # The read-ahead starts small, and grows only with what the reader has taken.
            window = max(4 * workers, min(self._next_index, 4 * workers * size))
            size = min(size, window // workers, self._next_index + window - feed.taken)
        return feed.take(size, self._workers.sender) if size > 0 and not self.errors else None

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
        self._take_back_waiting_items()

    def _take_back_waiting_items(self) -> None:
        """Queue again the items behind a slow one. Their worker will not start them."""
        for handle in self._workers.having(Phase.BUSY):
            chunk, status, now = handle.chunk, handle.status, handle.status.now()
            if chunk is None or len(chunk.items) == 1 or status.stage != Stage.RUNNING:
                continue
            handle.running_at = handle.running_at or status.now()
            overdue = now - handle.running_at > 1.5 * self._time_limit
            if overdue and (cut := status.item + 1) < chunk.end:
                handle.chunk = chunk.part(chunk.start, cut)
                self._put_back(chunk.part(cut, chunk.end))
                self._chunk_size = 1

    def _recover(self, lost: WorkerLost, chunk: Chunk) -> None:
        index, host_lost = lost.item, lost.handle.worker.lost
        self._hosts_lost[index] += host_lost
        if host_lost and self._hosts_lost[index] < _HOSTS_LOST:
            self._put_back(chunk)
        elif lost.stage == Stage.RUNNING or len(chunk.items) == 1:
            # The results that the worker had not yet sent were lost with it.
            self._put_back(chunk.part(chunk.start, index))
            self._put_back(chunk.part(index + 1, chunk.end))
            self._fail(chunk, index, lost.error, None)
        else:
            self._put_back(chunk, 1)  # Sending one at a time will show which item it was.

    def _take_results(self, reply: Reply, chunk: Chunk) -> None:
        outcome: ChunkOutcome = reply.message.body
        results, errors = self._unpack(reply, chunk.start)
        if not results:
            if len(chunk.items) > 1:
                self._put_back(chunk, 1)
            else:
                self._fail(chunk, chunk.start, errors[chunk.start], reply.handle.rank)
            return
        start, end = chunk.start, chunk.start + outcome.done
        self._put_back(chunk.part(end, chunk.end))
        for index in [*sorted(errors), end]:
            if index > start:
                self._finish(start, results[start - chunk.start : index - chunk.start])
            if index in errors:
                self._fail(chunk, index, errors[index], reply.handle.rank)
            start = index + 1
        self._resize(outcome, reply.message.payloads[0].nbytes)

    def _resize(self, outcome: ChunkOutcome, result_bytes: int) -> None:
        overhead = outcome.chunk_overhead
        rate = outcome.done / max(outcome.seconds - overhead, 1e-6)
        ideal = int(rate * max(_CHUNK_SECONDS, _OVERHEADS * overhead))
        self._chunk_size = max(1, min(ideal, max(self._chunk_size, _GROWTH * outcome.done)))
        self._smallest_size = int(rate * _FEWEST_OVERHEADS * overhead)
        self._time_limit = max(self._time_limit, 2 * _OVERHEADS * overhead)
        self._item_bytes = max(self._item_bytes, result_bytes / outcome.done)

    def _fail(self, chunk: Chunk, index: int, error: BaseException, rank: int | None) -> None:
        """Retry an item, collect its error or end the run. A crash's error needs no ``rank``."""
        if isinstance(error, ForkBombError):
            raise error  # It comes from a run inside the worker, and must stop all.
        self._tries[index] += 1
        if self._tries[index] <= self.retries and not isinstance(error, TransferError):
            self._put_back(chunk.part(index, index + 1))
            return
        if rank is not None:
            name = self.feed.name(index, chunk.item(index))
            add_note(error, f"Raised on {name}, in worker {rank}.")
        if (tries := self._tries.pop(index)) > 1:
            add_note(error, f"The item was tried {tries} times.")
        if self.collect:
            self._finish(index, [error])
            return
        self._end_with(index, error)
        self._stop = min(self._stop, index)
        for busy in self._workers.having(Phase.BUSY):
            if busy.chunk and busy.chunk.start > index:
                busy.status.cancelled = 1
