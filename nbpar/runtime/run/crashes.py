"""Why a run's worker is gone, and when to stop replacing those that go."""

from __future__ import annotations

import functools
import time
from collections import defaultdict

from nbpar.errors import ForkBombError, NbparError, add_note
from nbpar.system import cgroups
from nbpar.watch.budget import MAX_RESTARTS

from . import failures
from .reporter import Reporter
from .worker_handle import WorkerHandle

#: Deaths before a worker is ready that one seat may have.
_START_TRIES = 3


@functools.lru_cache(maxsize=1)
def _oom_kills_at(_second: int) -> int:
    """Read once a second, since reading takes a tenth of a small run."""
    return cgroups.oom_kills()


class CrashTracker:
    def __init__(self, workers: int, reporter: Reporter) -> None:
        self._reporter = reporter
        self._most_in_a_row = max(MAX_RESTARTS, 3 * workers)
        #: With no chunk finished in between.
        self.in_a_row = 0
        #: By rank, those of workers that had no chunk.
        self.early: defaultdict[int, list[NbparError]] = defaultdict(list)
        self._oom_kills = _oom_kills_at(int(time.monotonic()))

    def explain(self, seat: WorkerHandle, subject: str) -> NbparError:
        if seat.worker.host:
            describe = failures.died_on_host
        elif seat.worker.child.exit_code() == -9 and cgroups.oom_kills() > self._oom_kills:
            describe = failures.out_of_memory
            self._oom_kills += 1
            _oom_kills_at.cache_clear()
        else:
            describe = failures.died
        error = describe(seat, subject, self._reporter)
        self.in_a_row += not seat.worker.lost
        if self.in_a_row > self._most_in_a_row:
            raise ForkBombError(
                f"{self.in_a_row} workers in a row died with no item finished, so no more were "
                f"started. The last: {error}"
            )
        return error

    def note_early(self, rank: int, error: NbparError) -> None:
        """Raises when another try is of no use."""
        (errors := self.early[rank]).append(error)
        if len(errors) == _START_TRIES:
            add_note(errors[0], f"This happened {_START_TRIES} times, so nbpar gave up.")
            raise errors[0]
