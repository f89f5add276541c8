"""The three shapes of work: a map, a lazy map, and one call on every rank."""

from __future__ import annotations

import atexit
import contextlib
import functools
import weakref
from collections.abc import Callable, Generator
from typing import Any

from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task

from . import failures
from .chunking import Feed
from .inline import Inline
from .run import Run
from .scheduler import Scheduler

_COLLECT = 'Use errors="collect" to go on past failures.'


def _gather(run: Run, scheduler: Scheduler, remedy: str) -> list[Any]:
    results: list[Any] = []
    try:
        with run:
            for block in scheduler.blocks():
                results += block
            scheduler.raise_failure()
    except BaseException as error:
        run.abandon()
        failures.attach_partial(error, scheduler.finished(results), remedy * scheduler.item_failed)
        raise
    return results


def _map_run(task: Task, feed: Feed, options: Options) -> Run:
    size = min(options.worker_count, feed.length or options.worker_count)
    return Run(task, size, options, ranked=False, name=feed.name)


def map_items(task: Task, feed: Feed, options: Options, collect: bool, retries: int) -> list[Any]:
    if options.worker_count == 0:
        inline, results = Inline(task, options, ranked=False), list[Any]()
        try:
            with inline.surroundings():
                for index, item in enumerate(feed.items):
                    results.append(inline.attempt(feed, index, item, collect, retries))
        except BaseException as error:
            failures.attach_partial(error, dict(enumerate(results)))
            raise
        return results
    if feed.exhausted:
        return []
    run = _map_run(task, feed, options)
    return _gather(run, Scheduler(run, feed, collect=collect, retries=retries), _COLLECT)


_iterators: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


@atexit.register
def _close_iterators() -> None:
    """Later in the interpreter's exit, the modules that closing needs are gone."""
    for iterator in list(_iterators):
        with contextlib.suppress(ValueError):  # It is running in another thread.
            iterator.close()


def iterate_items(
    task: Task, feed: Feed, options: Options, collect: bool, retries: int
) -> Generator[Any, None, None]:
    _iterators.add(iterator := _iterate(task, feed, options, collect, retries))
    return iterator


def _iterate(
    task: Task, feed: Feed, options: Options, collect: bool, retries: int
) -> Generator[Any, None, None]:
    with failures.hidden_frames():
        if options.worker_count == 0:
            inline = Inline(task, options, ranked=False)
            for index, item in enumerate(feed.items):
                with inline.surroundings():
                    result = inline.attempt(feed, index, item, collect, retries)
                yield result
            return
        if feed.exhausted:
            return
        run = _map_run(task, feed, options)
        scheduler = Scheduler(run, feed, lazy=True, collect=collect, retries=retries)
        try:
            with run:
                for block in scheduler.blocks():
                    yield from block
                scheduler.raise_failure()
        except KeyboardInterrupt:
            run.abandon()
            raise


def on_every_rank(task: Task, options: Options) -> tuple[list[Any], frozenset[str]]:
    """The results by rank, and every name that the code in reach mentions."""
    if options.worker_count == 0:
        inline = Inline(task, options, ranked=True)
        with inline.surroundings(), contextlib.ExitStack() as cleanup:
            function: Callable[[int], Any] = functools.partial(inline.call, 0)
            for setup in options.team.setups if options.team else ():
                function = functools.partial(setup.call, function, cleanup)
            return [function(0)], frozenset()
    size = options.worker_count
    run = Run(task, size, options, ranked=True, name=lambda rank, _: f"rank {rank}")
    results = _gather(run, Scheduler(run, Feed([list(range(size))])), "")
    return results, frozenset(run.sender.modules.mentioned)
