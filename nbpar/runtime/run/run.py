"""This module defines a run as the monitor, the reporters and the dashboard see it."""

import time

from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.guarded import Breach, GuardedRun, ProcessBreach
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.report.timeline import FinishedRun
from nbpar.watch import budget
from . import guard_errors
from .scheduler import Scheduler
from .worker_group import WorkerGroup


class Run(GuardedRun):
    """A run is one map, one cell, one `Process`, or the working life of a pool or an executor.

    Its figures are read from its workers and its scheduler, which only its driver moves forward.
    """

    def __init__(self, workers: WorkerGroup, scheduler: Scheduler, *, background: bool) -> None:
        self.workers, self.scheduler = workers, scheduler
        self.options, self.sender, self.console = workers.options, workers.sender, workers.console
        #: Whether it serves a pool, an executor or a process, which the caller uses as it goes on.
        self.background = background
        self._began = time.monotonic()

    @property
    def done(self) -> int:
        return self.scheduler.done

    @property
    def total(self) -> int | None:
        return self.scheduler.feed.length

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def rate(self) -> float | None:
        """The items finished in a second, if that can be told."""
        if not (self.scheduler.many_per_worker and self.done and self.workers.first_sent):
            return None
        return self.done / max(1e-6, time.monotonic() - self.workers.first_sent)

    @property
    def seconds_left(self) -> float | None:
        rate = self.rate
        return max(0, self.total - self.done) / rate if rate and self.total else None

    def unfinished_lines(self) -> list[str]:
        """Return the lines that the workers are still writing, such as progress bars."""
        lines = ((h.label, s.unfinished) for h in self.workers.handles for s in h.lines.values())
        return [label + text[-200:] for label, texts in lines for text in texts]

    def for_report(self, title: str, *, can_profile: bool, was_stopped: bool) -> FinishedRun:
        """Return what a report needs of this run, which has just ended."""
        timeline, scheduler = self.workers.timeline, self.scheduler
        timeline.had_company |= bool(MONITOR.runs)
        return FinishedRun(
            timeline,
            title,
            scheduler.noun,
            scheduler.done,
            scheduler.feed.items_per_call,
            time.perf_counter() - timeline.began,
            was_stopped=was_stopped,
            has_failed=bool(scheduler.errors) or 2 * scheduler.failed > scheduler.done,
            is_remote=self.workers.lease.backend.remote,
            can_profile=can_profile,
            was_profiled=self.options.profile,
            file_label=self.console.file_label,
        )

    def workers_by_rank(self) -> dict[int, Worker]:
        return {handle.rank: handle.worker for handle in self.workers.handles}

    def shared_bytes(self) -> int:
        return self.sender.costs.shared_bytes

    def result_bytes(self) -> int:
        return self.scheduler.result_bytes

    def on_breach(self, breach: Breach) -> None:
        if self.workers.guard_error:
            return
        shortage = self.workers.shortage
        if isinstance(breach, ProcessBreach):
            budget.stop_enclosing_run(breach.too_deep)
            self.workers.stop(guard_errors.too_many_processes(breach, self.workers, self.scheduler))
        elif shortage.stop_half(self.workers.handles, breach):
            return
        else:
            self.workers.stop(guard_errors.too_much_memory(breach, self.workers, self.scheduler))
        if local := self.local_workers():  # A host of a cluster has already killed its own.
            POOL.kill_from_outside(local.values())


def active_runs() -> list[Run]:
    return [run for run in MONITOR.runs if isinstance(run, Run)]
