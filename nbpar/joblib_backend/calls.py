"""This module runs one call of a `Parallel` object."""

import atexit
import contextlib
import inspect
import multiprocessing
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from joblib.externals.loky.process_executor import TerminatedWorkerError

from nbpar import cluster, errors
from nbpar.adapters import joblib_internals
from nbpar.runtime.common import background
from nbpar.runtime.common.background import RunThread
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.futures.calls import INTERRUPTED
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.run.scheduler import POLL_SECONDS
from nbpar.runtime.run.worker_driver import WorkerDriver
from . import inputs
from .batches import Batch, BatchFeed, BatchScheduler

#: A call that is stopped waits this many seconds for its thread, which may be in the user's input.
_STOP_SECONDS = 2.0


class JoblibTaskTimeout(errors.TaskTimeout, multiprocessing.TimeoutError):
    """A task took too long. Code that was written for loky catches this too."""


class JoblibWorkerDied(errors.WorkerDied, TerminatedWorkerError):  # type: ignore[misc]
    """A worker ended while it had a task. Code that was written for loky catches this too."""


_AS_WITH_LOKY: dict[type, Any] = {
    errors.TaskTimeout: JoblibTaskTimeout,
    errors.WorkerDied: JoblibWorkerDied,
}


@contextlib.contextmanager
def _errors_as_with_loky() -> Iterator[None]:
    try:
        yield
    except errors.NbparError as error:
        error.__class__ = _AS_WITH_LOKY.get(type(error), type(error))
        raise


class ListCall:
    """This is a call that returns a list. It runs in the caller's thread, as a map does."""

    def __init__(self, parallel: Any, runner: Any, options: Options) -> None:
        self.feed = BatchFeed(getattr(parallel, "n_tasks", None))  # joblib has this from 1.5 on.
        self._parallel, self._runner, self._options = parallel, runner, options
        self._function: Any = None

    def next_batch_size(self) -> int:
        if self._function is None and self.feed.length is None:  # Nothing has been read yet.
            self.feed.length = inputs.count(joblib_internals.unread_input(self._parallel))
        return self.feed.wanted_size

    def submit(self, batch: Any, callback: Callable[[Any], object]) -> Batch:
        tasks = joblib_internals.tasks_in(batch)
        if self._function is None:
            self._function = tasks[0][0]
            unread = joblib_internals.unread_input(self._parallel)
            # With a fixed batch size, joblib has not asked `next_batch_size` before it read.
            if self.feed.length is None and (left := inputs.count(unread)):
                self.feed.length = (
                    len(tasks) + joblib_internals.waiting_tasks(self._parallel) + left
                )
            self.feed.runs_no_code = not inputs.may_change_arguments(unread)
        return self.feed.add(tasks, callback)

    def begin_retrieval(self) -> None:
        """Note that joblib has submitted its first batches, and is about to ask for results."""
        self.feed.has_first_batches = True
        if self.feed.unfinished:
            with _errors_as_with_loky():
                self._driver(BatchScheduler(self.feed), in_background=False).collect()

    def results(self, batch: Batch) -> list[Any]:
        return batch.results()

    def stop(self) -> None:
        """End whatever is left of the call."""

    def _driver(self, scheduler: BatchScheduler, *, in_background: bool) -> WorkerDriver:
        # The first task's function goes ahead with its globals, which are then checked for lost
        # writes. Any other callable may have state, of which each chunk must get a new copy.
        function = inspect.unwrap(self._function)
        arguments = [(function, "function")] if type(function) is FunctionType else []
        task = Task(self._runner, vars(sys.modules["__main__"]), arguments, can_profile=False)
        options, backend = cluster.choose_backend(self._options)
        return WorkerDriver(task, scheduler, options, Lease(backend), background=in_background)


class GeneratorCall(ListCall):
    """This is a call that returns a generator. It has a thread, and goes on while nobody reads."""

    def __init__(self, parallel: Any, runner: Any, options: Options) -> None:
        super().__init__(parallel, runner, options)
        self._is_ordered = parallel.return_as == "generator"
        joblib_internals.leave_order_to_backend(parallel)
        self._changed = background.TickingCondition(threading.RLock())
        #: If the results are unordered, these batches have finished and have not been read.
        self._unread: deque[Batch] = deque()
        self._thread: RunThread | None = None
        self._wake: Callable[[], None] = lambda: None
        self._advance_seeds: Callable[[], None] = lambda: None
        self._is_stopped = False
        self._error: BaseException | None = None

    def submit(self, batch: Any, callback: Callable[[Any], object]) -> Batch:
        queued = super().submit(batch, callback)
        if queued.start == 0:
            with _errors_as_with_loky():
                driver = self._driver(BatchScheduler(self.feed, self._on_done), in_background=True)
                driver.start_thread(self, "nbpar-joblib", wakeable=True)
            if background.follow_cell():
                background.on_interrupt(self.stop)
        self._wake()
        return queued

    def begin_retrieval(self) -> None:
        self.feed.has_first_batches = True
        self._wake()

    def results(self, batch: Batch) -> list[Any]:
        """Wait for this batch's results, or for the next to finish if they are unordered."""

        def is_ready() -> bool:
            return batch.is_done if self._is_ordered else bool(self._unread)

        background.tick()
        with self._changed, _errors_as_with_loky():
            self._changed.wait_for(lambda: is_ready() or self._error is not None)
            if not is_ready():
                assert self._error is not None
                raise self._error
        return (batch if self._is_ordered else self._unread.popleft()).results()

    def stop(self) -> None:
        self._is_stopped = self.feed.has_first_batches = True
        self._wake()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)
            self._advance_seeds()

    def _on_done(self, batch: Batch) -> None:
        with self._changed:
            if not self._is_ordered:
                self._unread.append(batch)
            self._changed.notify_all()

    # The methods of `ThreadWork` follow.

    def on_start(self, driver: WorkerDriver, thread: RunThread) -> None:
        self._thread, self._wake = thread, driver.wake
        self._advance_seeds = driver.seeds.advance
        _generator_calls.add(self)

    def serve(self, driver: WorkerDriver) -> None:
        scheduler, feed = driver.scheduler, self.feed
        while not scheduler.is_over():
            if self._is_stopped and feed.unfinished:
                raise errors.NbparError(INTERRUPTED)
            scheduler.dispatch()
            # The blocks hold no results. Taking them shows when all before a failure have come.
            if not (scheduler.next_block() or scheduler.is_over()):
                driver.step(POLL_SECONDS)
        driver.raise_failure()

    def on_end(self, driver: WorkerDriver, error: BaseException | None) -> None:
        with self._changed:
            self._error, self._wake = error, lambda: None
            self._changed.notify_all()


_generator_calls: weakref.WeakSet[GeneratorCall] = weakref.WeakSet()


@atexit.register
def _stop_generator_calls() -> None:
    """Stop the unfinished generators now. Later in the exit, their threads no longer run."""
    for call in list(_generator_calls):
        call.stop()
