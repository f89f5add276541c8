"""Decides which worker gets which items, and what a failure leads to."""

from __future__ import annotations

import heapq
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbpar.errors import ForkBombError, TransferError, add_note
from nbpar.runtime.common.protocol import Outcome, Stage
from nbpar.runtime.common.status_page import CANCEL, ITEM, STAGE

from . import failures
from .chunking import CHUNK_BYTES, Chunk, Feed
from .run import TICK, ChunkEvent, Run
from .worker_handle import State, WorkerHandle

#: Seconds of work in a chunk: long against a round trip, short against a person's patience.
_CHUNK_TIME = 0.02
_GROWTH = 8
#: A chunk's work as a multiple of its chunk overhead: as a rule, and at least.
_TOLLS, _LEAST_TOLLS = 20, 4
#: After a failure, how long the other workers get to finish their items or fail too.
GRACE = 1.0
#: An item that was running on this many hosts when each was lost is taken for the cause.
_HOSTS_LOST = 3


class Scheduler:
    """In a ranked run, item ``r`` is for rank ``r``, and all ranks start together."""

    def __init__(
        self, run: Run, feed: Feed, *, lazy: bool = False, collect: bool = False, retries: int = 0
    ) -> None:
        self._run, self._feed = run, feed
        self._lazy, self._collect, self._retries = lazy, collect, retries
        #: Finished stretches of results by first index, and the next index to hand over.
        self._blocks: dict[int, list[Any]] = {}
        self._cursor = 0
        #: Chunks to send again: start, a tie-breaker, the largest part to send, and the chunk.
        self._returned: list[tuple[int, int, float, Chunk]] = []
        self._tries: Counter[int] = Counter()
        self._orphaned: Counter[int] = Counter()
        self._errors: dict[int, BaseException] = {}
        self._stop = math.inf
        self._deadline = math.inf
        self._size = self._least = 1
        self._item_bytes = 0.0
        run.total = feed.length
        run.sender.frozen = feed.sliceable and not lazy

    def blocks(self) -> Iterator[list[Any]]:
        """The results in order, a stretch at a time. Ends early if `raise_failure` has something to raise."""
        while True:
            self._dispatch()
            self._cursor = self._feed.skipped.pop(self._cursor, self._cursor)
            if self._cursor in self._blocks:
                block = self._blocks.pop(self._cursor)
                yield block
                self._cursor += len(block)
                del block
                if self._lazy:
                    self._handle(self._run.pump(0))
            elif self._is_over():
                return
            else:
                self._handle(self._run.pump(TICK))
                self._relieve()

    def step(self, timeout: float) -> dict[int, Any]:
        """Instead of `blocks`, for items that are wanted as they finish: those that just have."""
        self._dispatch()
        self._handle(self._run.pump(0 if self._blocks else timeout))
        finished, self._blocks = self.finished([]), {}
        return finished

    def finished(self, before: list[Any]) -> dict[int, Any]:
        """The results so far, by index; ``before`` are those already handed over."""
        blocks = {0: before, **self._blocks} if before else self._blocks
        return {i: v for start in sorted(blocks) for i, v in enumerate(blocks[start], start)}

    @property
    def item_failed(self) -> bool:
        return bool(self._errors)

    def raise_failure(self) -> None:
        if self._errors and self._run.ranked:
            # The first to fail is the cause; the others may be its effects.
            raise failures.summarize(self._errors, next(iter(self._errors)), "rank")
        if self._errors:
            raise failures.summarize(self._errors, min(self._errors), "item")
        if self._feed.error:
            raise self._feed.error

    def _is_over(self) -> bool:
        busy = self._run.having(State.BUSY)
        if not self._errors:
            return self._feed.exhausted and not self._returned and not busy
        reached = self._cursor >= self._stop or self._run.ranked
        # An imap owes its reader every result before the failed one, however long that takes.
        late = time.monotonic() > self._deadline
        return (reached and not busy) or (late and (reached or not self._lazy))

    def _dispatch(self) -> None:
        run = self._run
        idle = run.having(State.IDLE)
        if run.ranked:
            if len(idle) == run.size and not self._feed.exhausted:
                for seat in idle:
                    self._give(seat)
            return
        for seat in idle:
            self._give(seat)
        wanted = (
            self._returned[0][0] < self._stop
            if self._returned
            else not self._feed.exhausted and not self._errors
        )
        if wanted and (gone := run.having(State.GONE)):
            run.refill(gone)

    def _give(self, seat: WorkerHandle) -> None:
        while chunk := self._next_chunk():
            try:
                nbytes = self._run.send(seat, chunk, keep_going=self._collect or self._retries > 0)
            except TransferError as error:
                if len(chunk.items) > 1:
                    self._put_back(chunk, len(chunk.items) // 2)
                else:
                    self._fail(chunk, chunk.start, error, seat)
            else:
                self._item_bytes = max(self._item_bytes / 2, nbytes / len(chunk.items))
                return

    def _next_chunk(self) -> Chunk | None:
        run, feed = self._run, self._feed
        size = min(self._size, max(1, int(CHUNK_BYTES / (self._item_bytes + 1))))
        if feed.length is not None:
            # Ever smaller towards the end, so that the workers finish together.
            left = feed.length - run.done
            size = min(size, max(1, left // (4 * run.size), min(self._least, left // run.size)))
        if self._returned and self._returned[0][0] < self._stop:
            _, _, most, chunk = heapq.heappop(self._returned)
            cut = chunk.start + int(min(size, most))
            self._put_back(chunk.part(cut, chunk.end), most)
            return chunk.part(chunk.start, cut)
        if self._lazy:
            # The read-ahead starts small, and grows only with what the reader has taken.
            window = max(4 * run.size, min(self._cursor, 4 * run.size * size))
            size = min(size, window // run.size, self._cursor + window - feed.drawn)
        return feed.take(size, run.sender) if size > 0 and not self._errors else None

    def _put_back(self, chunk: Chunk, most: float = math.inf) -> None:
        if chunk.items:
            heapq.heappush(self._returned, (chunk.start, id(chunk), most, chunk))

    def _relieve(self) -> None:
        """Take back the items that wait behind a slow one. The worker's loop says why it is safe."""
        for seat in self._run.having(State.BUSY):
            chunk, fields, now = seat.chunk, seat.worker.status.fields, seat.worker.status.now()
            if chunk is None or len(chunk.items) == 1 or fields[STAGE] != Stage.RUNNING:
                continue
            seat.running_at = seat.running_at or seat.worker.status.now()
            overdue = now - seat.running_at > 1.5 * self._run.chunk_budget
            if overdue and (cut := fields[ITEM] + 1) < chunk.end:
                seat.chunk = chunk.part(chunk.start, cut)
                self._put_back(chunk.part(cut, chunk.end))
                self._size = 1

    def _handle(self, events: list[ChunkEvent]) -> None:
        for event in events:
            if event.error is None:
                self._take_results(event)
            elif event.seat.worker.lost and not self._run.ranked and self._is_blameless(event):
                self._put_back(event.chunk)
            elif event.stage == Stage.RUNNING or len(event.chunk.items) == 1:
                # The results that the worker had not yet sent went down with it.
                self._put_back(event.chunk.part(event.chunk.start, event.item))
                self._put_back(event.chunk.part(event.item + 1, event.chunk.end))
                self._fail(event.chunk, event.item, event.error, None)
            else:
                self._put_back(event.chunk, 1)  # One at a time will show which item it was.

    def _is_blameless(self, event: ChunkEvent) -> bool:
        self._orphaned[event.item] += 1
        return self._orphaned[event.item] < _HOSTS_LOST

    def _take_results(self, event: ChunkEvent) -> None:
        assert event.message
        chunk, sender = event.chunk, self._run.sender
        outcome: Outcome = event.message.body
        payloads = iter(event.message.payloads)
        payload = next(payloads)
        errors: dict[int, BaseException] = {}
        try:
            results = sender.unpack(payload)
        except Exception as error:
            results = []
            errors[chunk.start] = failures.undeliverable(
                "The result could not be rebuilt in the notebook", error
            )
        errors |= {f.item: failures.rebuild(f, payloads, sender) for f in outcome.failures}
        if not results:
            if len(chunk.items) > 1:
                self._put_back(chunk, 1)
            else:
                self._fail(chunk, chunk.start, errors[chunk.start], event.seat)
            return
        self._run.held += 0 if self._lazy else payload.nbytes
        self._put_back(chunk.part(chunk.start + outcome.done, chunk.end))
        start = chunk.start
        for index in [*sorted(errors), chunk.start + outcome.done]:
            if index > start:
                self._finish(start, results[start - chunk.start : index - chunk.start])
            if index in errors:
                self._fail(chunk, index, errors[index], event.seat)
            start = index + 1
        if not self._run.ranked:
            rate = outcome.done / max(outcome.seconds - outcome.chunk_overhead, 1e-6)
            fits = int(rate * max(_CHUNK_TIME, _TOLLS * outcome.chunk_overhead))
            self._least = int(rate * _LEAST_TOLLS * outcome.chunk_overhead)
            self._run.chunk_budget = max(
                self._run.chunk_budget, 2 * _TOLLS * outcome.chunk_overhead
            )
            self._size = max(1, min(fits, max(self._size, _GROWTH * outcome.done)))
            self._item_bytes = max(self._item_bytes, payload.nbytes / outcome.done)

    def _finish(self, start: int, results: list[Any]) -> None:
        self._blocks[start] = results
        self._run.done += len(results)

    def _fail(
        self, chunk: Chunk, index: int, error: BaseException, seat: WorkerHandle | None
    ) -> None:
        """``seat`` is None when the error already names the worker and the item."""
        if isinstance(error, ForkBombError):
            raise error  # from a run inside a worker; neither to be retried nor collected
        self._tries[index] += 1
        if self._tries[index] <= self._retries and not isinstance(error, TransferError):
            self._put_back(chunk.part(index, index + 1))
            return
        tries = self._tries.pop(index)
        if seat and not self._run.ranked:
            add_note(
                error,
                f"Raised on {self._feed.name(index, chunk.items[index - chunk.start])}, in worker {seat.rank}.",
            )
        if tries > 1:
            add_note(error, f"The item was tried {tries} times.")
        if self._collect:
            self._finish(index, [error])
            return
        self._errors[index] = error
        self._stop = min(self._stop, index)
        self._deadline = min(self._deadline, time.monotonic() + GRACE)
        for busy in self._run.having(State.BUSY):
            if busy.chunk and busy.chunk.start > index:
                busy.worker.status.fields[CANCEL] = 1
