"""The watchdog counts the workers' processes, and stops a run that has more than its budget.

It has a thread of its own, apart from the monitor's. Reading the memory of a process that is
forking can block for half a second, and a fork bomb would go on doubling meanwhile.
"""

import os
import threading
import time
from collections.abc import Callable

from nbpar.runtime.pool.guarded import GuardedRun
from nbpar.runtime.pool.local import POOL
from nbpar.system.tree import Tree
from nbpar.watch import budget
from . import guards

#: The seconds between two counts during a run, and with nothing running.
_BUSY_PAUSE, _IDLE_PAUSE = 0.2, 0.6


class Watchdog:
    """``runs`` returns the runs in progress. ``note_incident`` takes news that concerns no run."""

    def __init__(
        self, runs: Callable[[], list[GuardedRun]], note_incident: Callable[[str], None]
    ) -> None:
        self._runs, self._note_incident = runs, note_incident
        #: The budget of the latest run, which goes on applying to what that run left running.
        self.latest_limit = 0
        #: The thread holds this while it has the runs in its variables.
        self.counting = threading.Lock()

    def count_until(self, ended: threading.Event) -> None:
        counted_at = time.monotonic()
        while not ended.wait(_BUSY_PAUSE):
            if self._runs() or time.monotonic() - counted_at >= _IDLE_PAUSE:
                counted_at = time.monotonic()
                try:
                    with self.counting:
                        self.count(self._runs())
                except OSError:
                    continue  # No descriptor was left, but there may be one next time.
                except Exception as error:  # The guard must outlast one failed count.
                    self._note_incident(f"nbpar failed once to count the processes: {error!r}")

    def count(self, runs: list[GuardedRun]) -> None:
        """Stop those of the runs that have passed the budget. Any thread may call this."""
        runs, tree = [run for run in runs if run.local_workers()], Tree(os.getpid())
        limit = max((run.options.process_budget for run in runs), default=self.latest_limit)
        guilty = [run for run in runs if any(w.status.alarm for w in run.local_workers().values())]
        # Inside a worker there is no need to count, because the outer kernel does.
        counts = limit and not guilty and not budget.in_force()
        if counts and tree.exceeds(limit, guards.budgeted(tree)):
            time.sleep(0.02)  # Workers that were just replaced may not have ended yet.
            tree = Tree(os.getpid())
            if not tree.exceeds(limit, guards.budgeted(tree)):
                return
            parents = [run for run in runs if any(map(tree.children.get, guards.pids_of(run)))]
            guilty = parents or runs
            if not guilty:
                POOL.kill_from_outside(w for w in list(POOL.idle) if tree.children.get(w.child.pid))
                self._note_incident(
                    f"Processes left by an earlier run grew to more than {limit}, and were killed."
                )
        for run in guilty:
            run.on_breach(guards.process_breach(run, tree, limit))
