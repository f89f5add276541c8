"""A cell has one dashboard for all its background runs, such as the epochs of a DataLoader."""

import time
import weakref
from typing import Any

from nbpar import units
from nbpar.runtime.common import background
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.run import reporter
from nbpar.runtime.run.run import active_runs
from .dashboard import Dashboard
from .view import ViewBuilder


class BackgroundDashboard:
    """This is the current cell's dashboard. It also passes on interrupts, and reports errors."""

    def __init__(self, shell: Any) -> None:
        self._reset()
        shell.events.register("post_run_cell", self._after_cell)
        background.CELL.viewers.append(self._tick)

    def _reset(self) -> None:
        self._dashboard: Dashboard | None = None
        self._views = ViewBuilder()
        self._began = self._due = 0.0
        self._seen: weakref.WeakSet[Worker] = weakref.WeakSet()
        self._count = self._peak = 0

    def _tick(self) -> None:
        runs = [run for run in active_runs() if run.background and not run.options.quiet]
        if not runs:
            return
        now = time.monotonic()
        if not self._began:
            self._began, self._due = now, now + reporter.SHOW_AFTER
        new = [w for run in runs for w in run.workers_by_rank().values() if w not in self._seen]
        self._seen.update(new)
        self._count += len(new)
        if self._dashboard:
            self._dashboard.restore()
        if now >= self._due:
            self._due = now + reporter.REFRESH
            self._dashboard = self._dashboard or Dashboard()
            self._dashboard.show(self._views.of_runs(runs))
            self._peak = max(self._peak, MONITOR.stats().total_bytes)

    def _after_cell(self, result: Any) -> None:
        stops, background.CELL.stoppers = background.CELL.stoppers, []
        # Jupyter signals only the kernel's own process group, and workers are not in it.
        if isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt):
            for stop in filter(None, (reference() for reference in stops)):
                stop()
        errors, background.CELL.errors = background.CELL.errors, []
        for error in errors[:1]:
            reporter.Reporter(quiet=False).write("stderr", f"{type(error).__name__}: {error}\n")
        if self._dashboard:
            self._dashboard.collapse(
                f"nbpar: {units.count(self._count, 'process')} in "
                f"{units.duration(time.monotonic() - self._began)} · peak memory "
                f"{units.size(self._peak)} with the notebook"
            )
        self._reset()
