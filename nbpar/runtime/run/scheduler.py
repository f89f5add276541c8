"""This module defines the interface of a scheduling policy, and the policy for ranks.

A scheduler decides which worker gets which items, and what a failure leads to. It never waits: the
driver polls the workers and tells it what happened. `item_scheduler` has the policy for maps.
"""

import abc
import math
import time
from collections.abc import Sequence
from typing import Any

from nbpar import units
from nbpar.errors import ForkBombError, add_note
from nbpar.runtime.common.protocol import RankInfo
from nbpar.runtime.common.user_frames import rebuild_error, text_of
from nbpar.runtime.pool.worker import Worker
from . import failures, partial
from .chunk import Chunk
from .events import Reply, WorkerLost
from .failed_call import FailureListener
from .feed import Feed
from .worker_group import WorkerGroup
from .worker_handle import Phase

#: The longest that a driver waits for the workers before it looks at the clocks again.
POLL_SECONDS = 0.05
#: After a failure, the other workers get this many seconds to finish their items or fail too.
GRACE_SECONDS = 1.0
#: Results that were rebuilt in fewer seconds than this get no span of their own on the timeline.
_WORTH_RECORDING = 2e-4


class Scheduler(abc.ABC):
    """This is the base of the policies. It holds the results and the errors, by index."""

    #: What messages call one unit of work, and the words after a count of finished ones.
    noun: str
    progress_words: str
    #: Whether each worker has many items. If not, a rate or an item's name tells the user nothing.
    many_per_worker: bool
    #: Whether the notebook's random generators get a separate stream in each worker or item.
    splits_generators: bool
    #: Whether the workers' random streams come from the notebook's seeds, if it has any.
    follows_seeds = True
    #: Whether the dashboard has a bar for the finished share.
    shows_progress = True
    #: Whether the caller takes results one at a time, and runs code of its own in between.
    lazy = False
    #: Whether the caller keeps the results until the end.
    holds_results = True
    #: Whether the run can go on with fewer workers than it began with.
    may_shrink = False
    #: Whether a failed item's exception counts as its result, and how many more tries it gets.
    collect, retries = False, 0
    #: This is told of each item that has no tries left.
    on_failure: FailureListener | None = None

    def __init__(self, feed: Feed) -> None:
        self.feed = feed
        #: The items that are done, and how many of them have an error as their result.
        self.done = self.failed = 0
        #: The size of the results that the caller is holding for the end of the run.
        self.result_bytes = 0
        #: The failures that will end the run, in the order in which they happened.
        self.errors: dict[int, BaseException] = {}
        #: Each block is a list of consecutive results, and its key is its first index.
        self._blocks: dict[int, list[Any]] = {}
        self._next_index = 0
        self._deadline = math.inf

    @abc.abstractmethod
    def workers_wanted(self, count: int) -> tuple[int, int]:
        """Return how many of ``count`` workers to use, and the fewest that will do."""

    @abc.abstractmethod
    def rank_info(self, number: int, size: int) -> RankInfo:
        """Return the rank that the code in this worker sees."""

    @abc.abstractmethod
    def dispatch(self) -> None:
        """Give work to the idle workers."""

    @abc.abstractmethod
    def handle(self, events: Sequence[Reply | WorkerLost]) -> None:
        """Take in the chunks that have finished, and those whose workers were lost."""

    @abc.abstractmethod
    def take_back(self, chunk: Chunk) -> None:
        """Have a chunk sent again, because its worker was lost before it came to it."""

    @property
    def poll_seconds(self) -> float:
        """The longest that the driver may wait for the workers before it calls `handle`."""
        return POLL_SECONDS

    @abc.abstractmethod
    def is_over(self) -> bool:
        """Return whether there is nothing more to wait for."""

    @abc.abstractmethod
    def raise_failure(self) -> None:
        """Raise the error that ended the run, if there is one."""

    def can_replace(self, worker: Worker) -> bool:
        """Return whether the run can go on if this worker dies before it has had any work."""
        return True

    def start(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self.feed.start(workers.sender)
        workers.sender.frozen = self.feed.runs_no_code and not self.lazy

    def count_as_done(self, count: int) -> None:
        """Note that the feed will pass over this many items."""
        self.done += count

    def next_block(self) -> tuple[int, list[Any]] | None:
        """Hand over the next results in order, with the first one's index, if they have come."""
        start = self._next_index = self.feed.skipped.pop(self._next_index, self._next_index)
        if (block := self._blocks.pop(start, None)) is None:
            return None
        self._next_index += len(block)
        return start, block

    def finished(self, before: Sequence[Any] = ()) -> dict[int, Any]:
        """Return the results so far by index. ``before`` are those that were handed over."""
        return partial.of_blocks({0: before, **self._blocks})

    def _finish(self, start: int, results: list[Any]) -> None:
        self._blocks[start] = results
        self.done += len(results)

    def _unpack(self, reply: Reply, start: int) -> tuple[list[Any], dict[int, BaseException]]:
        """Return a chunk's results, and its errors by index. The list is empty if it was lost."""
        sender, payloads = self._workers.sender, iter(reply.message.payloads)
        errors: dict[int, BaseException] = {}
        began = time.perf_counter()
        try:
            results = sender.unpack(next(payloads))
        except Exception as error:
            results = []
            errors[start] = rebuild_error("The result could not be rebuilt in the notebook", error)
        for failure in reply.message.body.failures:
            errors[failure.item] = failures.exception_of(failure, payloads, sender)
        nbytes = reply.message.payloads[0].nbytes
        self._workers.timeline.result_bytes += nbytes
        if time.perf_counter() - began > _WORTH_RECORDING:
            self._workers.timeline.note_unpacked(reply.handle.rank, began)
        if results and self.holds_results:
            self.result_bytes += nbytes
        return results, errors

    def _end_with(self, index: int, error: BaseException) -> None:
        self.errors[index] = error
        self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)

    def _note_other_errors(self, error: BaseException, groups: list[list[int]]) -> None:
        for group in groups[:3]:
            other, where = self.errors[group[0]], self.feed.name_several(self.noun, group)
            first_line = text_of(other).partition("\n")[0]
            add_note(error, f"On {where}: {type(other).__name__}: {first_line[:200]}")


class _Ranks(Feed):
    process_noun = "rank"

    def name(self, index: int, item: Any) -> str:
        return f"rank {index}"


class RankScheduler(Scheduler):
    """This runs one call on every worker. All start together, as they may wait for each other."""

    noun, progress_words = "rank", "ranks done"
    many_per_worker = splits_generators = False

    def __init__(self, size: int) -> None:
        super().__init__(_Ranks([list(range(size))]))
        #: By rank, the calls whose workers were lost before they came to them.
        self._unstarted: dict[int, Chunk] = {}

    def workers_wanted(self, count: int) -> tuple[int, int]:
        return count, count

    def rank_info(self, number: int, size: int) -> RankInfo:
        return RankInfo(number, size, size)

    def start(self, workers: WorkerGroup) -> None:
        self.feed = _Ranks([list(range(workers.size))])  # There may be fewer than were asked for.
        super().start(workers)

    def can_replace(self, worker: Worker) -> bool:
        return not worker.lost

    def dispatch(self) -> None:
        workers = self._workers
        if len(idle := workers.having(Phase.IDLE)) == workers.size:
            for handle in idle:
                if chunk := self.feed.take(1, workers.sender):
                    workers.send_chunk(handle, chunk, math.inf)
        for handle in workers.having(Phase.IDLE) if self._unstarted else ():
            if chunk := self._unstarted.pop(handle.rank, None):
                workers.send_chunk(handle, chunk, math.inf)

    def take_back(self, chunk: Chunk) -> None:
        self._unstarted[chunk.start] = chunk

    def handle(self, events: Sequence[Reply | WorkerLost]) -> None:
        for event in events:
            rank = event.handle.rank
            if isinstance(event, WorkerLost):
                self._end_with(rank, event.error)
                continue
            results, errors = self._unpack(event, rank)
            if isinstance(errors.get(rank), ForkBombError):
                raise errors[rank]  # It comes from a run inside the worker, and must stop all.
            if errors:
                self._end_with(rank, errors[rank])
            else:
                self._finish(rank, results)

    def is_over(self) -> bool:
        running = not self.feed.exhausted or self._unstarted or self._workers.having(Phase.BUSY)
        return not running or time.monotonic() > self._deadline

    def raise_failure(self) -> None:
        if self.errors:
            # The first to fail is the cause, and the others may be its effects.
            first, error = next(iter(self.errors.items()))
            alike, *others = failures.group_alike(self.errors, first)
            add_note(error, f"Raised on {units.numbered('rank', alike)}.")
            self._note_other_errors(error, others)
            raise error
