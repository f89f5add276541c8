"""This module adds up the runs of a cell, and words the line that they leave."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from nbpar import units
from nbpar.runtime.run.run import Run


@dataclass(frozen=True)
class Counters:
    """These are a run's counters at one moment."""

    when: float
    done: int = 0
    failed: int = 0
    busy_seconds: float = 0.0

    @classmethod
    def of(cls, run: Run) -> "Counters":
        failed = run.scheduler.failed + len(run.scheduler.errors)
        return cls(time.monotonic(), run.done, failed, run.workers.busy_seconds)


@dataclass(frozen=True)
class Totals:
    """This is what some runs have done in one cell."""

    runs: int = 0
    #: The items and the ranks that are done, and how many of either have failed.
    items: int = 0
    ranks: int = 0
    failed: int = 0
    #: The seconds in which any of the runs was going on.
    seconds: float = 0.0
    #: The seconds that the workers worked, and that they could have worked.
    busy_seconds: float = 0.0
    worker_seconds: float = 0.0
    workers: int = 0
    peak_memory: int = 0
    #: How the latest run ended, if it did not finish: "stopped" or "paused".
    ending: str = ""

    def plus(self, run: Run, since: Counters, seconds: float, ending: str) -> "Totals":
        """Add what a run has done since these counters. It has added ``seconds`` to the cell's time."""
        now, is_map = Counters.of(run), run.scheduler.many_per_worker
        done = now.done - since.done
        return Totals(
            runs=self.runs + 1,
            items=self.items + done * is_map,
            ranks=self.ranks + done * (not is_map),
            failed=self.failed + now.failed - since.failed,
            seconds=self.seconds + seconds,
            busy_seconds=self.busy_seconds + now.busy_seconds - since.busy_seconds,
            worker_seconds=self.worker_seconds + (now.when - since.when) * run.workers.size,
            workers=max(self.workers, run.workers.size * is_map),
            peak_memory=max(self.peak_memory, run.peak_memory),
            ending=ending,
        )

    def line(self) -> str:
        counts = {"item": self.items, "rank": self.ranks}
        done = " and ".join(units.count(n, noun) for noun, n in counts.items() if n)
        outcome = f"{done or '0 items'} in {units.duration(self.seconds)}"
        if self.ending:
            outcome = f"{self.ending} after {units.duration(self.seconds)}"
            outcome += f", with {done} done" * bool(done)
        outcome += f", {self.failed:,} failed" * bool(self.failed)
        runs = f"{self.runs:,} runs, " * (self.runs > 1)
        workers = f"{units.count(self.workers, 'worker')} " * bool(self.workers)
        busy, *peak = self.figures()
        return " · ".join([f"nbpar: {runs}{outcome}", workers + busy, *peak])

    def figures(self) -> Sequence[str]:
        """Return how busy the workers were, and their peak memory if that was measured."""
        busy = f"{min(1.0, self.busy_seconds / max(1e-6, self.worker_seconds)):.0%} busy"
        whose = "workers'" if self.workers else "ranks'"
        peak = f"{whose} peak memory {units.size(self.peak_memory)}"
        return [busy, peak] if self.peak_memory else [busy]
