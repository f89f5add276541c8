"""This module shows a run's progress."""

import sys
import time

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

    def tick(self, run: Run) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REFRESH
            self.refresh(run)

    def refresh(self, run: Run) -> None:
        if sys.stdout:
            sys.stdout.flush()
        for topic, text in MONITOR.warnings.items():
            if topic not in self._warned_topics:
                self._warned_topics.add(topic)
                self.hint(text)
        if not self.quiet and sys.stderr and sys.stderr.isatty():
            self.show_status(" | ".join([_progress_line(run), *run.unfinished_lines()[:1]]))

    def finish(self, run: Run, *, failed: bool) -> None:
        self.erase_status()

    def withdraw(self) -> None:
        """Leave the run that has just ended out of any summary, since its work was discarded."""

    def conclude(self, text: str) -> None:
        """Say more of the run that has just ended. A notebook makes this the run's summary."""
        self.hint(text)


def choose(*, quiet: bool, background: bool = False) -> Reporter:
    """Return the reporter for these surroundings. A ``background`` run has its own thread."""
    offers = (factory(quiet, background) for factory in REPORTER_FACTORIES)
    return next(filter(None, offers), None) or Reporter(quiet=quiet or background)
