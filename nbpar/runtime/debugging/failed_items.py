"""This module keeps the failed items of the latest run that had any."""

import contextlib
import dataclasses
import functools
import pickle
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nbpar.errors import ForkBombError, MemoryLimitError, NbparError, WorkerDied
from nbpar.runtime.common import batches
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.run.failed_call import FailedCall
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.inline import InlineDriver
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.transfer.objects.type_checks import is_tensor
from nbpar.transfer.pickler import dump_plain
from .latest import Latest, remember

#: A run's failed items are kept up to this number, and while keeping them has taken less than this.
_MOST_ITEMS, _MOST_SECONDS = 10_000, 0.25
#: Running an item that ended in one of these could end the kernel too.
FATAL_ERRORS = WorkerDied, MemoryLimitError, ForkBombError
_NOTHING_FAILED = "No item has failed yet, so there is nothing to run again."

#: While this context lasts, the notebook is ready for an item, and the function runs it.
Rerun = Callable[[], contextlib.AbstractContextManager[Callable[[], Any]]]


class FailedItem(NamedTuple):
    """This is an item, a batch or an iteration that can be run again."""

    positions: range
    name: str
    rerun: Rerun
    is_fatal: bool
    is_seeded: bool
    #: The error itself is not kept, since its `.partial` holds all the results.
    error_id: int = 0
    #: This says how a rerun differs from what the item met in its run.
    caution: str = ""


class FailedItems:
    """These are the failed items of one run. The first of them makes it the latest run's."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.items: list[FailedItem] = []
        #: Whether more items have failed than are kept.
        self.is_cut = False
        self._seconds = 0.0

    @contextlib.contextmanager
    def keeping(self) -> Iterator[bool]:
        """Say whether the block may keep something. If it fails, that is only not kept."""
        began = time.thread_time()
        has_room = len(self.items) < _MOST_ITEMS and self._seconds < _MOST_SECONDS
        with contextlib.suppress(Exception):  # It may be the very item that cannot be built.
            yield has_room
        self._seconds += time.thread_time() - began

    def add(self, make: Callable[[], FailedItem]) -> None:
        """Keep an item if there is room, and if `%nbpar debug` could ever ask for it."""
        if "IPython" not in sys.modules:
            return
        LAST_FAILURES.run, count = self, len(self.items)
        with self.keeping() as has_room:
            if has_room:
                self.items.append(make())
        self.is_cut |= len(self.items) == count

    @contextlib.contextmanager
    def seeded(
        self, task: Task, index: int, tries: int, seeds: Mapping[str, int]
    ) -> Iterator[None]:
        """Give the kernel the random streams that an item had, for the length of the block."""
        options = dataclasses.replace(self._options, timeout=None, profile=False)
        driver = InlineDriver(task, ItemScheduler(Feed([()])), options, seeds)
        with driver:
            driver.seed(index, tries)
            yield

    def is_seeded(self, notebook_seeds: Mapping[str, int]) -> bool:
        return self._options.seed is not None or bool(notebook_seeds)


class _LastFailures:
    def __init__(self) -> None:
        #: This is the latest run that had failures, or the reason why none can be run again.
        self.run: FailedItems | str = _NOTHING_FAILED

    def forget(self) -> None:
        self.run = _NOTHING_FAILED

    def note_failed_rank(self) -> None:
        self.run = (
            "The last failure was a rank's, which cannot run without the others. Use %debug to see "
            "its variables, or run it again with --workers 0 (workers=0)."
        )

    def find(self, wanted: object = None) -> FailedItem:
        """Return the item with this position or this error, or by default the earliest."""
        if isinstance(run := self.run, str):
            raise NbparError(run)
        for item in sorted(run.items, key=lambda item: item.positions.start):
            if wanted is None or item.error_id == id(wanted) or _is_in(wanted, item.positions):
                return item
        starts = sorted(item.positions.start for item in run.items)
        listed = ", ".join(map(str, starts[:10])) + ", ..." * (len(starts) > 10)
        if run.is_cut:
            raise NbparError(f"That item was not kept. Those that were are at: {listed or 'none'}")
        raise NbparError(f"That is none of the last run's failed items. They are at: {listed}")


def _is_in(wanted: Any, positions: range) -> bool:
    return hasattr(type(wanted), "__index__") and wanted.__index__() in positions


LAST_FAILURES = _LastFailures()


def _detached(part: Any) -> Any:
    """Return a part of an array or a frame that neither keeps the whole alive nor is refilled."""
    if type(part) is list:
        return list(map(_detached, part))
    if is_tensor(part):
        return part.clone()
    if not (batches.is_sliced(part) and hasattr(type(part), "copy")):
        return part
    copy = part.copy()
    if "name" in getattr(part, "__dict__", ()):  # pandas gives a group its key in this way.
        object.__setattr__(copy, "name", part.name)
    return copy


def anew(value: Any) -> Latest:
    """Return a function that gives a copy of plain data each time, since a rerun may change it."""
    return lambda: pickle.loads(data) if (data := dump_plain(value)) else _detached(value)


class DatasetReader:
    """This keeps what is needed to read a dataset's items again."""

    def __init__(self, dataset: Any, namespace: dict[str, Any]) -> None:
        self._dataset = dataset
        #: Reading any other dataset runs the user's code, which may be what failed.
        self.latest = None if batches.is_sliced(dataset) else remember(dataset, namespace)

    def keep(self, read: Callable[[Any], Any]) -> Latest:
        """Return a function that gives ``read(dataset)``."""
        if (latest := self.latest) is None:
            return anew(_detached(read(self._dataset)))
        return lambda: read(latest())


class MapFailures:
    """This listens to a map's scheduler, and keeps each failed call's arguments."""

    def __init__(
        self, function: Any, feed: Feed, options: Options, namespace: dict[str, Any]
    ) -> None:
        self._function, self._namespace = remember(function, namespace), namespace
        self._star, self._is_batch = feed.star, bool(feed.batch_size)
        self._readers = {at: DatasetReader(data, namespace) for at, data in feed.datasets.items()}
        self._failures = FailedItems(options)

    def __call__(self, call: FailedCall) -> None:
        self._failures.add(functools.partial(self._failed_item, call))

    def _argument(self, at: int, column: Sequence[Any]) -> Latest:
        if at not in self._readers:
            return anew(list(column) if self._is_batch else column[0])
        if self._is_batch:
            return self._readers[at].keep(lambda dataset: batches.batch_of(dataset, column))
        return self._readers[at].keep(lambda dataset: dataset[column[0]])

    def _failed_item(self, call: FailedCall) -> FailedItem:
        columns = zip(*call.items, strict=True) if self._star else [call.items]
        arguments = [self._argument(at, column) for at, column in enumerate(columns)]
        datasets = [reader.latest for reader in self._readers.values() if reader.latest]
        function, namespace, failures = self._function, self._namespace, self._failures
        start, _, name, _, tries, seeds = call
        count = len(call.items) if self._is_batch else None

        @contextlib.contextmanager
        def rerun() -> Iterator[Callable[[], Any]]:
            latest = function()
            named = [*((dataset(), "dataset") for dataset in datasets), (latest, "function")]
            with failures.seeded(Task(latest, namespace, named), start, tries, seeds):
                yield functools.partial(_call, latest, arguments, count)

        positions = range(start, start + (count or 1))
        is_fatal, is_seeded = isinstance(call.error, FATAL_ERRORS), failures.is_seeded(seeds)
        return FailedItem(positions, name, rerun, is_fatal, is_seeded, id(call.error))


def _call(function: Callable[..., Any], arguments: list[Latest], count: int | None) -> Any:
    values = [argument() for argument in arguments]
    return batches.call_on_batch(function, values, count) if count else completed(function(*values))
