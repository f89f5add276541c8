"""This module prepares the three shapes of work: a map, a lazy map, and one call on every rank."""

import atexit
import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import MappedFunction, Task
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.runtime.report.timeline import LAST_RUN
from . import quick_scheduler
from .driver import Driver
from .failed_call import FailureListener
from .feed import Feed
from .frozen_feed import FrozenFeed
from .inline import InlineDriver
from .item_scheduler import ItemScheduler, UnorderedScheduler
from .lease import Lease
from .scheduler import RankScheduler, Scheduler
from .worker_driver import WorkerDriver

COLLECT_REMEDY = 'Use errors="collect" to go on past failures.'

T = TypeVar("T")


@dataclass
class Work(Generic[T]):
    """This is a call whose arguments have been checked, and whose run has not begun.

    The caller's thread calls `finish`, or a job opens the run and calls it in a thread of its own.
    """

    #: This drives the run, if there is one, and returns what the call returns.
    finish: Callable[[], T]
    driver: Driver | None = None
    #: This returns the results so far, by index. Any thread may call it.
    partial: Callable[[], Mapping[int, Any]] = dict


def _driver_for(task: Task, scheduler: Scheduler, options: Options, lease: Lease) -> Driver:
    if options.worker_count == 0:
        LAST_RUN.note_no_workers()
        return InlineDriver(task, scheduler, options)
    return WorkerDriver(task, scheduler, options, lease)


class MapCall(NamedTuple):
    """This is all that a call of `nbpar.map` or `nbpar.imap` asks for."""

    task: Task
    feed: Feed
    options: Options
    lease: Lease
    collect: bool
    retries: int
    on_failure: FailureListener | None

    def driver(self, *, lazy: bool = False, ordered: bool = True) -> Driver:
        policy: Callable[..., Scheduler] = ItemScheduler if ordered else UnorderedScheduler
        feed = FrozenFeed(self.feed) if self.options.as_job else self.feed
        is_plain = not (lazy or self.options.as_job or isinstance(self.task.function, TaskHooks))
        if is_plain and (key := quick_scheduler.key_for(self.task.users_function, feed)):
            policy = functools.partial(quick_scheduler.QuickScheduler, key=key)
        scheduler = policy(
            feed, lazy=lazy, collect=self.collect, retries=self.retries, on_failure=self.on_failure
        )
        return _driver_for(self.task, scheduler, self.options, self.lease)


def _with_row_windows(call: MapCall) -> MapCall:
    """Return the call with a stand-in for each very large array whose rows are its items."""
    task, function, count = call.task, call.task.function, call.options.worker_count
    # A job must not read the array after the call has returned, since the user may change it.
    is_here_and_now = count and not (call.options.as_job or call.lease.backend.remote)
    if not (is_here_and_now and call.feed.datasets and isinstance(function, MappedFunction)):
        return call
    windows = call.feed.open_windows(task.namespace, count)
    replaced = {id(function.datasets[at]) for at in windows}
    function = dataclasses.replace(function, datasets=function.datasets | windows)
    named = [each for each in task.arguments if id(each[0]) not in replaced]
    return call._replace(task=dataclasses.replace(task, function=function, arguments=named))


def map_items(call: MapCall) -> Work[list[Any]]:
    if call.feed.exhausted:
        LAST_RUN.note_no_work()
        return Work(list)
    driver = _with_row_windows(call).driver()
    return Work(lambda: driver.collect(COLLECT_REMEDY), driver, driver.finished)


def iterate_items(call: MapCall, *, ordered: bool) -> Generator[Any, None, None]:
    _iterators.add(iterator := _iterate(call, ordered))
    return iterator


def _iterate(call: MapCall, ordered: bool) -> Generator[Any, None, None]:
    with hidden_frames(), contextlib.closing(call.feed):
        if not call.feed.exhausted:
            yield from call.driver(lazy=True, ordered=ordered).iterate()


_iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Close the unfinished imaps now. Later in the exit, the modules that this needs are gone."""
    for iterator in list(_iterators):
        with contextlib.suppress(ValueError):  # It is running in another thread.
            iterator.close()


def on_every_rank(
    task: Task, options: Options, lease: Lease, on_failure: Callable[[], None]
) -> Work[list[Any]]:
    """Return the work of calling the task on every rank. Its result is a list by rank."""
    driver = _driver_for(task, RankScheduler(max(1, options.worker_count)), options, lease)

    def finish() -> list[Any]:
        try:
            # With no workers, an error may come from a map in the call, whose `.partial` must stay.
            return driver.collect(partial=options.worker_count > 0)
        finally:
            if driver.scheduler.errors:
                on_failure()

    return Work(finish, driver, driver.finished)
