"""With ``workers=0``, a task runs in the kernel's own process, where debuggers work."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from nbpar.errors import add_note
from nbpar.runtime.common import batches
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.hooks import hooks_of
from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.sync import seeds
from nbpar.runtime.sync.item_streams import ItemStreams
from nbpar.runtime.sync.thread_limits import limited_threads
from nbpar.transfer.reducers import rng
from nbpar.transfer.sender import Sender
from . import reporter
from .chunk import Chunk
from .driver import Driver
from .failed_call import FailedCall
from .scheduler import Scheduler


class InlineDriver(Driver):
    """This drives a run with no workers. Nothing is copied, and the kernel calls each item."""

    def __init__(
        self,
        task: Task,
        scheduler: Scheduler,
        options: Options,
        notebook_seeds: Mapping[str, int] | None = None,
    ) -> None:
        """With ``notebook_seeds``, the items get the streams that they had in that earlier run."""
        self._task, self.scheduler, self._options = task, scheduler, options
        self._cleanup = contextlib.ExitStack()
        self._error: BaseException | None = None
        self._seeder = None
        self.sender = Sender(task.namespace, None)
        self._streams = ItemStreams(dict(notebook_seeds)) if notebook_seeds else None
        if options.seed is not None or self._streams:
            if split := scheduler.splits_generators:
                task.define(self.sender)  # This finds the generators that workers would reseed.
            self._seeder = seeds.Seeder(
                options.seed, self.sender.generators, split=split, streams=self._streams
            )
        self._status = hooks_of(task.function).status = StatusPage()
        if options.timeout:
            reporter.choose(quiet=options.quiet).hint("with 0 workers, the timeout does not apply.")
        if options.profile:
            reporter.choose(quiet=options.quiet).hint(
                "with 0 workers there is no profile. Use %%prun."
            )

    def _open(self) -> None:
        if not self.scheduler.lazy:
            self._act_as_worker(self._cleanup)

    def _abandon(self) -> None:
        self._cleanup.close()

    def _act_as_worker(self, cleanup: contextlib.ExitStack) -> None:
        """Give the kernel a worker's rank, threads and seeds, until ``cleanup`` unwinds."""
        cleanup.enter_context(STATE.acting_as(STATE.rank._replace(rank=0, world_size=1)))
        if self._options.threads or self._seeder:
            cleanup.enter_context(limited_threads(self._options.thread_count))
        if self._seeder:
            cleanup.enter_context(seeds.preserved(self.sender.generators))
            cleanup.callback(setattr, STATE.run, "seeded_generators", STATE.run.seeded_generators)
            STATE.run.seeded_generators = ()
            cleanup.callback(ImportHook(rng.LIBRARIES, self._seeder.seed_library).remove)
            self._seeder.adopt_new()

    def seed(self, index: int, tries: int = 0) -> None:
        """Begin the random streams that a worker would have for this item."""
        if self._seeder:
            self._seeder.start(index)
        if self._streams and (start_item := self._streams.start_chunk(index, tries)):
            start_item(index)

    def blocks(self) -> Iterator[tuple[int, list[Any]]]:
        function = self._task.function
        call = self._call if self._seeder or isinstance(function, Cell) else function
        for wrapper in self._task.wrappers:
            wrapper = wrapper.prepared(lambda: POOL.rendezvous([], self._cleanup))
            call = functools.partial(wrapper.call, call, self._cleanup)
        calls = self.scheduler.feed.enumerated()
        if batch_size := self.scheduler.feed.batch_size:
            calls = batches.group(calls, batch_size)
        for index, item in calls:
            self._status.item = index
            try:
                if self.scheduler.lazy:  # The reader's own code runs between the items.
                    with contextlib.ExitStack() as cleanup:
                        self._act_as_worker(cleanup)
                        results = self._attempt(call, index, item)
                else:
                    results = self._attempt(call, index, item)
            except StopIteration as error:  # A generator cannot raise this one.
                self._error = error
                return
            yield index, results

    def raise_failure(self) -> None:
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None  # Its traceback holds this driver, and that cycle would last.

    def _call(self, item: Any) -> Any:
        self.seed(self._status.item)
        if isinstance(function := self._task.function, Cell):
            return _run_cell(function, self._task.namespace)
        return function(item)

    def _attempt(self, call: Callable[[Any], Any], index: int, item: Any) -> list[Any]:
        """Call the function on an item or a batch, and return a result for each item."""
        scheduler, retries = self.scheduler, self.scheduler.retries
        is_batch = scheduler.feed.batch_size is not None
        while True:
            try:
                result = completed(call(item))
                return result if is_batch else [result]
            except Exception as error:
                if (retries := retries - 1) >= 0:
                    continue
                chunk = Chunk(index, item if is_batch else [item])
                if scheduler.many_per_worker:
                    add_note(error, f"Raised on {scheduler.feed.name_call(chunk, index)}.")
                if scheduler.on_failure:
                    name = scheduler.feed.name_call(chunk, index)
                    scheduler.on_failure(FailedCall(index, chunk.items, name, error, 0, {}))
                if scheduler.collect:
                    return [error] * len(chunk.items)
                raise


class _CellScope(dict[str, Any]):
    """This is a cell's top-level names. Writes go to the notebook too, where its functions look.

    The notebook's names are put back afterwards, but these stay for `%debug`.
    """

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace

    def __getitem__(self, name: str) -> Any:
        return (self._namespace if self._namespace else dict(self))[name]

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self._namespace[name] = value

    def __delitem__(self, name: str) -> None:
        self.pop(name, None)
        del self._namespace[name]

    def detach(self) -> None:
        self._namespace = {}


def _run_cell(cell: Cell, namespace: dict[str, Any]) -> Any:
    before, scope = dict(namespace), _CellScope(namespace)
    try:
        return cell.execute(0, namespace, scope)
    finally:
        scope.detach()
        for name in namespace.keys() - before.keys():
            del namespace[name]
        namespace.update(before)
