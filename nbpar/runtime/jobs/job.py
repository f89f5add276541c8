"""This module defines `nbpar.Job`, and keeps the list of a process's jobs."""

import atexit
import concurrent.futures
import contextlib
import contextvars
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from types import TracebackType
from typing import Any, Generic, NoReturn, TypeVar

from nbpar import system, units
from nbpar.errors import NbparError, add_note
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.user_frames import hidden_frames, users_part
from nbpar.runtime.run import reporter
from nbpar.runtime.run.work import Work
from nbpar.runtime.run.worker_driver import WorkerDriver

#: Cancelling waits this many seconds for the job's thread, which may be combining the results.
_CANCEL_SECONDS = 5.0
_AWAIT_SECONDS = 0.02

T = TypeVar("T")


class JobCancelled(NbparError, concurrent.futures.CancelledError):
    """A job was cancelled before it had finished."""


class Job(Generic[T]):
    """This is a call that goes on in the background. ``background=True`` returns one.

    You can also ``await`` it. After `cancel`, `result` raises `concurrent.futures.CancelledError`.
    """

    def __init__(self, work: Work[T]) -> None:
        self._work: Work[T] | None = work
        self._driver = work.driver if isinstance(work.driver, WorkerDriver) else None
        self._ended = background.TickingEvent()
        self._error: BaseException | None = None
        self._traceback: TracebackType | None = None
        self._partial: Mapping[int, Any] = {}
        self._title, self._last_progress = self._driver.title if self._driver else "", ""
        self._reporter = self._driver.reporter if self._driver else None

    def done(self) -> bool:
        """Return whether the job has finished, failed or been cancelled."""
        return self._ended.is_set()

    def result(self, timeout: float | None = None) -> T:
        """Wait for the job, and return what the call would have returned, or raise its error.

        After ``timeout`` seconds this raises `TimeoutError`. Neither that nor an interrupt stops
        the job.
        """
        with hidden_frames():
            with self._being_waited_for():
                has_ended = self._ended.wait(timeout)
            if not has_ended:
                raise TimeoutError(f"The job goes on, with {self._progress()}. Ask again later.")
            if self._error is not None:
                raise self._error.with_traceback(self._traceback)
            return self._value

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        with hidden_frames():
            with self._being_waited_for():
                while not self.done():  # Waking now and then also lets ipykernel see an interrupt.
                    yield from asyncio.sleep(_AWAIT_SECONDS).__await__()
            return self.result()

    @property
    def partial(self) -> Mapping[int, Any]:
        """The results that have finished so far, by the item's position or by rank."""
        work = self._work
        return work.partial() if work else self._partial

    def cancel(self) -> bool:
        """Stop the job and its workers, and return whether it has been cancelled.

        What had finished stays in `partial`.
        """
        self._ask_to_stop()
        self._ended.wait(_CANCEL_SECONDS)
        return isinstance(self._error, JobCancelled)

    def __repr__(self) -> str:
        state = "finished" if self.done() else "running"
        if self._error is not None:
            is_cancelled = isinstance(self._error, JobCancelled)
            state = "cancelled" if is_cancelled else f"failed with {type(self._error).__name__}"
        about = ", ".join(filter(None, [state, self._progress()]))
        return f"<Job{f' for {self._title}' * bool(self._title)}: {about}>"

    def _is_not_the_result(self, *_: object) -> NoReturn:
        raise TypeError("This is a job, not its results. Use job.result(), or job.partial.")

    __iter__ = __getitem__ = __len__ = _is_not_the_result

    def __bool__(self) -> bool:
        return True

    @contextlib.contextmanager
    def _being_waited_for(self) -> Iterator[None]:
        try:
            with self._reporter.waiting_for_job() if self._reporter else contextlib.nullcontext():
                yield
        except BaseException as interrupt:
            if not self.done():
                add_note(interrupt, "Only the waiting was stopped, and the job goes on.")
            raise

    def _progress(self) -> str:
        if (driver := self._driver) is None:
            return self._last_progress
        run = driver.run
        total = units.count(run.total or 0, run.scheduler.noun)
        return f"{run.done:,} of {total} done in {units.duration(run.elapsed)}"

    def _ask_to_stop(self) -> None:
        if driver := self._driver:
            driver.run.workers.stop(JobCancelled("The job was cancelled."))

    def _start(self, cleanup: contextlib.ExitStack) -> None:
        """Open the run, and leave the rest, with what is in ``cleanup``, to a new thread."""
        assert self._work
        if (driver := self._driver) is None:
            self._value = self._work.finish()
            self._end()
            return
        driver.open_ahead(cleanup)
        driver.reporter.start_job(driver.run, self._ask_to_stop)
        # ipykernel finds in the context which cell a thread's warnings and logs belong to.
        context = contextvars.copy_context()
        context.run(reporter.JOB_REPORTER.set, driver.reporter)
        with interrupts.deferred():
            arguments = self._serve, (rest := cleanup.pop_all())
            cleanup.push(rest)  # This stays only if the thread cannot be started.
            threading.Thread(None, context.run, "nbpar-job", arguments, daemon=True).start()
            cleanup.pop_all()
            _jobs[self] = None

    def _serve(self, cleanup: contextlib.ExitStack) -> None:
        assert self._work
        assert self._reporter
        try:
            with cleanup:
                self._value = self._work.finish()
        except BaseException as error:
            self._traceback = users_part(error.__traceback__)
            self._error = error.with_traceback(self._traceback)
        try:
            failure = None if isinstance(self._error, JobCancelled) else self._error
            if failure is not None and vars(failure).get("partial"):
                add_note(failure, "The job's `.partial` has the finished results too.")
            self._reporter.end_job(failure)
        finally:
            self._end()

    def _end(self) -> None:
        """Let go of the run and the data that it was sent, and wake those who wait."""
        with contextlib.suppress(OSError, NbparError):  # A folder of results may be gone.
            self._partial = self.partial
        self._last_progress, self._work, self._driver = self._progress(), None, None
        self._ended.set()


#: These are in the order in which they began. A running job's thread keeps it alive.
_jobs: weakref.WeakKeyDictionary[Job[Any], None] = weakref.WeakKeyDictionary()


def perform(prepare: Callable[[contextlib.ExitStack], Work[T]], options: Options) -> T | Job[T]:
    """Return the result of some work or, if the options ask for one, a job that is doing it.

    ``prepare`` gets a stack for whatever must be closed when the work is over.
    """
    if options.as_job and options.worker_count == 0:
        raise ValueError(
            "A background job needs workers. With 0 workers, it would run on the variables that "
            "later cells are changing."
        )
    with contextlib.ExitStack() as cleanup:
        work = prepare(cleanup)
        if not options.as_job:
            return work.finish()
        (job := Job(work))._start(cleanup)
        return job


def all_jobs() -> list[Job[Any]]:
    """Return the jobs that are running, and the ended ones that the user still has."""
    return [job for reference in _jobs.keyrefs() if (job := reference())]


def cancel_all() -> int:
    """Cancel the jobs that are running, and return how many there were."""
    running = [job for job in all_jobs() if not job.done()]
    for job in running:
        job._ask_to_stop()
    for job in running:
        job.cancel()
    return len(running)


@atexit.register
def _cancel_at_exit() -> None:
    if count := cancel_all():
        stopped = units.count(count, "unfinished job")
        print(
            f"nbpar: stopped {stopped} at exit. To wait for one, call its result().",
            file=sys.stderr,
        )


system.after_fork(_jobs.clear)
