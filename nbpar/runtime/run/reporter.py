"""This module shows a run's progress."""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from nbpar import units
from nbpar.runtime.common.at_import import REPORTER_FACTORIES
from nbpar.runtime.monitor.monitor import MONITOR
from .console import Console
from .run import Run

#: A run shows no progress for this many seconds, and then refreshes it this often.
SHOW_AFTER, REFRESH = 1.0, 0.3


def _progress_line(run: Run) -> str:
    total = "" if run.total is None else f"/{run.total:,}"
    parts = [f"{run.done:,}{total} {run.scheduler.progress_words}", units.duration(run.elapsed)]
    if failed := run.scheduler.failed:
        parts.insert(1, f"{failed:,} failed")
    if (left := run.seconds_left) is not None:
        parts.append(f"about {units.duration(left)} left")
    return f"nbpar: {', '.join(parts)}"


class Reporter(Console):
    """A reporter is a console that also shows progress. A notebook has its own subclasses."""

    def __init__(self, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self._due = time.monotonic() + SHOW_AFTER
        self._warned_topics: set[str] = set()
        self._shows_status, self._waiters = True, 0

    def tick(self, run: Run) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REFRESH
            self.refresh(run)

    def refresh_in(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds

    def refresh(self, run: Run) -> None:
        if sys.stdout:
            sys.stdout.flush()
        for topic, text in MONITOR.warnings.items():
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                self.hint(text)
        if not self.quiet and self._shows_status and sys.stderr and sys.stderr.isatty():
            self.show_status(" | ".join([_progress_line(run), *run.unfinished_lines()[:1]]))

    def finish(self, run: Run, *, failed: bool) -> None:
        self.erase_status()

    def withdraw(self) -> None:
        """Leave the run that has just ended out of any summary, since its work was discarded."""

    def conclude(self, text: str) -> None:
        """Say more of the run that has just ended. A notebook makes this the run's summary."""
        self.hint(text)

    def start_job(self, run: Run, cancel: Callable[[], None]) -> None:
        """Note that the run goes on in the background from here, until it ends or is cancelled."""
        self._shows_status = False  # It would get in the way of what the user types.

    @contextlib.contextmanager
    def waiting_for_job(self) -> Iterator[None]:
        """Note that the block is about to get the job's error, which then need not be shown."""
        self._waiters += 1
        try:
            yield
        finally:
            self._waiters -= 1

    def end_job(self, error: BaseException | None) -> None:
        """Note that the job is over, and show its error unless a caller is about to get that."""
        if error is not None and not self._waiters:
            self.show_failure(error)

    def show_failure(self, error: BaseException) -> None:
        text = "".join(traceback.format_exception(error))
        self.write("stderr", f"nbpar: a background job has failed.\n{text}")


#: In a job's thread, this is the job's reporter.
JOB_REPORTER: ContextVar[Reporter | None] = ContextVar("JOB_REPORTER", default=None)


def choose(*, quiet: bool, background: bool = False, as_job: bool = False) -> Reporter:
    """Return the reporter for these surroundings. A ``background`` run is a pool's or a process's."""
    offers = (factory(quiet, background, as_job) for factory in REPORTER_FACTORIES)
    chosen: Reporter | None = JOB_REPORTER.get() or next(filter(None, offers), None)
    return chosen or Reporter(quiet=quiet or background)
