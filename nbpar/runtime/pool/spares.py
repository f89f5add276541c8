"""This module decides which workers to start ahead of need, where there is no template to fork.

On Windows and macOS each new process imports torch or pandas for itself, which takes seconds. So while
the notebook has such a library, the pool starts *spare* workers that import it in the background: enough
for a run with the default number of workers, and for the processes that a loader last started.
"""

import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from nbpar import system
from nbpar.runtime.common.options import DEFAULTS, LOCAL
from nbpar.watch import budget
from .worker import Worker

_SLOW_TO_IMPORT = frozenset({"pandas", "sklearn", "torch"})
#: A spare is taken to need this many bytes, and all of them may have this share of the free memory.
_SPARE_BYTES, _MEMORY_SHARE = 256 << 20, 0.25
#: Spares wait this many seconds for the latest processes to get going, and longer if those still run.
_PAUSE_SECONDS, _BUSY_PAUSE_SECONDS = 0.5, 2.0


class SparePlan(NamedTuple):
    """This is what the pool should do now."""

    to_start: int = 0
    #: These idle workers should import the libraries, and these should end.
    to_prepare: Sequence[Worker] = ()
    to_end: Sequence[Worker] = ()


def are_worthwhile(libraries: Collection[str]) -> bool:
    return not _SLOW_TO_IMPORT.isdisjoint(libraries) and not budget.in_force()


class Spares:
    """This remembers what the notebook is likely to ask for."""

    def __init__(self) -> None:
        #: Whether the extension is loaded, so that a run may follow at any time.
        self.expects_runs = False
        self._processes, self._asked_at = 0, 0.0

    def note_processes(self, running: int) -> None:
        """Note that a `Process` has taken a new worker, and that so many such are now running."""
        self._processes, self._asked_at = running, time.monotonic()

    def plan(self, idle: Sequence[Worker], busy: int, libraries: Collection[str]) -> SparePlan:
        pause = _BUSY_PAUSE_SECONDS if busy else _PAUSE_SECONDS
        if not are_worthwhile(libraries) or time.monotonic() - self._asked_at < pause:
            return SparePlan()
        options, unused = DEFAULTS.options, [worker for worker in idle if worker.is_unused]
        for_runs = self.expects_runs and not busy and options.on in (None, LOCAL)
        missing = max(self._processes - len(unused), options.worker_count * for_runs - len(idle), 0)
        ready = [worker for worker in idle if worker.libraries.issuperset(libraries)]
        lacking = [worker for worker in idle if for_runs or worker.is_unused if worker not in ready]
        if not (missing or lacking or unused):
            return SparePlan()
        free = system.memory().spare + _SPARE_BYTES * len(ready)
        if (room := int(_MEMORY_SHARE * free / _SPARE_BYTES) - len(ready)) < 0:
            return SparePlan(to_end=unused[room:])
        return SparePlan(min(missing, max(0, room - len(lacking))), lacking[:room])
