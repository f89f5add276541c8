"""This module turns joblib's batches into a run's items, and the results back into batches."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbpar.runtime.run.chunk import Chunk
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender
from .arguments import RepeatedArguments
from .runner import JoblibTask, as_first

#: A batch is small enough for joblib to read its tasks in this many seconds.
_READ_SECONDS = 0.02


@dataclass(eq=False)
class Batch:
    """This is a list of consecutive tasks that joblib has submitted together."""

    start: int
    size: int
    #: This tells joblib that the batch has finished. joblib then submits another, if it has one.
    callback: Callable[[Any], object] | None
    #: By the index of its first task, each list of results that has come.
    blocks: dict[int, list[Any]] = field(default_factory=dict)

    @property
    def is_done(self) -> bool:
        return sum(map(len, list(self.blocks.values()))) == self.size

    def results(self) -> list[Any]:
        return [result for start in sorted(self.blocks) for result in self.blocks[start]]


@dataclass(eq=False)
class _TaskChunk(Chunk):
    """This is a chunk of tasks, which may have the same arguments as other chunks."""

    repeated: RepeatedArguments = field(kw_only=True)

    def part(self, start: int, end: int) -> Chunk:
        return _TaskChunk(start, super().part(start, end).items, repeated=self.repeated)

    def pack(self, sender: Sender) -> list[Payload]:
        # A pickle inside another brings its own segments, which cannot go to another host.
        may_reuse = sender.frozen and not sender.remote
        tasks = self.repeated.replaced(self.items, sender) if may_reuse else self.items
        # The sender warns if tasks with different indices have the same random generator. A library
        # knows what it passes: scikit-learn gives every task an estimator that none of them uses.
        is_users = is_users_module(getattr(tasks[0][0], "__module__", None))
        indices = range(self.start, self.end) if is_users else range(1)
        return [sender.pack([as_first(tasks[0]), *tasks[1:]], "the item", indices)]


class BatchFeed(Feed):
    """This is a feed of the tasks that joblib has submitted.

    A chunk is never more than one batch. The tasks of a chunk share their arguments, so with
    ``batch_size=1`` each task has copies of its own, as it does with loky.
    """

    def __init__(self, length: int | None) -> None:
        super().__init__([iter(())])
        self.length, self.star = length, True
        #: Whether joblib has submitted its first batches, so that only a callback brings more.
        self.has_first_batches = False
        #: The batches whose callback has not returned.
        self.unfinished: list[Batch] = []
        self._waiting: deque[Chunk] = deque()
        self._repeated = RepeatedArguments()
        self._submitted = 0
        self._chunk_size, self._read_seconds = 1, 1e-6

    @property
    def wanted_size(self) -> int:
        """The number of tasks that joblib should put in its next batches."""
        readable = int(_READ_SECONDS * self._submitted / self._read_seconds)
        return max(1, min(self._chunk_size, readable))

    def add(self, tasks: list[JoblibTask], callback: Callable[[Any], object]) -> Batch:
        """Queue a batch. joblib holds a lock meanwhile, so two threads never do this at once."""
        self.unfinished.append(batch := Batch(self._submitted, len(tasks), callback))
        self._waiting.append(_TaskChunk(batch.start, tasks, repeated=self._repeated))
        self._submitted += batch.size
        return batch

    def take(self, most: int, sender: Sender) -> Chunk | None:
        self._chunk_size = most
        self.exhausted = self.has_first_batches and not self.unfinished
        if not self._waiting:
            return None
        if not sender.frozen:
            sender.captured.record_early()
        chunk = self._waiting.popleft()
        self.taken = min(chunk.start + most, chunk.end)
        if self.taken < chunk.end:
            self._waiting.appendleft(chunk.part(self.taken, chunk.end))
        return chunk.part(chunk.start, self.taken)

    def batch_of(self, index: int) -> Batch:
        return next(b for b in self.unfinished if index < b.start + b.size)

    def report(self, batch: Batch) -> None:
        """Tell joblib that a batch has finished. It may read more of the user's input now."""
        callback, batch.callback = batch.callback, None  # It holds the batch, which makes a cycle.
        assert callback
        is_only_source, before = self.has_first_batches, self._submitted
        began = time.perf_counter()
        callback(batch)
        self._read_seconds += time.perf_counter() - began
        self.unfinished.remove(batch)
        if is_only_source and self._submitted == before:
            self.length = before
            self.exhausted = not self.unfinished

    def name(self, index: int, item: Any) -> str:
        function, args, kwargs = item
        name = getattr(function, "__name__", type(function).__name__)
        return f"{super().name(index, ([*args] or [*kwargs.values()])[:4])} of {name}"


class BatchScheduler(ItemScheduler):
    """This schedules the tasks as a map's items, and passes on each batch as soon as it is whole."""

    def __init__(self, feed: BatchFeed, on_done: Callable[[Batch], None] | None = None) -> None:
        """With ``on_done``, the results go there, and the scheduler keeps none."""
        super().__init__(feed, holds_results=on_done is None)
        self._batches, self._on_done = feed, on_done

    def workers_wanted(self, count: int) -> tuple[int, int]:
        if self._batches.has_first_batches:  # joblib never has more than these under way.
            count = min(count, len(self._batches.unfinished))
        return super().workers_wanted(count)

    def _finish(self, start: int, results: list[Any]) -> None:
        batch = self._batches.batch_of(start)
        batch.blocks[start] = results
        super()._finish(start, results if self.holds_results else [None] * len(results))
        if batch.is_done:
            if self._on_done:
                self._on_done(batch)
            if not self.errors:
                self._batches.report(batch)
