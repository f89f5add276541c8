"""This module runs the three shapes of work: a map, a lazy map, and one call on every rank."""

import atexit
import contextlib
import weakref
from collections.abc import Generator
from typing import Any, NamedTuple

from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.common.user_frames import hidden_frames
from .driver import Driver
from .feed import Feed
from .inline import InlineDriver
from .item_scheduler import ItemScheduler, UnorderedScheduler
from .lease import Lease
from .scheduler import RankScheduler, Scheduler
from .worker_driver import WorkerDriver

COLLECT_REMEDY = 'Use errors="collect" to go on past failures.'


def _driver_for(task: Task, scheduler: Scheduler, options: Options, lease: Lease) -> Driver:
    if options.worker_count == 0:
        return InlineDriver(task, scheduler, options)
    return WorkerDriver(task, scheduler, options, lease)


class MapJob(NamedTuple):
    """This is all that a call of `nbpar.map` or `nbpar.imap` asks for."""

    task: Task
    feed: Feed
    options: Options
    lease: Lease
    collect: bool
    retries: int

    def driver(self, *, lazy: bool = False, ordered: bool = True) -> Driver:
        policy = ItemScheduler if ordered else UnorderedScheduler
        scheduler = policy(self.feed, lazy=lazy, collect=self.collect, retries=self.retries)
        return _driver_for(self.task, scheduler, self.options, self.lease)


def map_items(job: MapJob) -> list[Any]:
    return [] if job.feed.exhausted else job.driver().collect(COLLECT_REMEDY)


def iterate_items(job: MapJob, *, ordered: bool) -> Generator[Any, None, None]:
    _iterators.add(iterator := _iterate(job, ordered))
    return iterator


def _iterate(job: MapJob, ordered: bool) -> Generator[Any, None, None]:
    with hidden_frames(), contextlib.closing(job.feed):
        if not job.feed.exhausted:
            yield from job.driver(lazy=True, ordered=ordered).iterate()


_iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Close the unfinished imaps now. Later in the exit, the modules that this needs are gone."""
    for iterator in list(_iterators):
        with contextlib.suppress(ValueError):  # It is running in another thread.
            iterator.close()


def on_every_rank(task: Task, options: Options, lease: Lease) -> tuple[list[Any], set[str]]:
    """Return the results by rank, and every name that the code which was sent mentions."""
    driver = _driver_for(task, RankScheduler(max(1, options.worker_count)), options, lease)
    # With no workers, an error may come from a map inside the call, whose `.partial` must stay.
    results = driver.collect(partial=options.worker_count > 0)
    return results, driver.sender.modules.mentioned
