"""One thread that samples the process tree while there are workers, and applies the guards.

It is a thread, and not part of a run's wait loop, so that the guards also hold while the reader
of an imap is away and between cells.
"""

from __future__ import annotations

import dataclasses
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nbpar import system
from nbpar.errors import warn
from nbpar.runtime.common.protocol import Stage
from nbpar.runtime.common.status_page import STAGE
from nbpar.runtime.pool.local import POOL
from nbpar.system import usage
from nbpar.system.tree import Tree
from nbpar.watch import budget
from nbpar.watch.history import SampleHistory, Topic
from nbpar.watch.sampler import Sample, Sampler
from nbpar.watch.stats import Stats

from . import guards
from .guards import Guarded

#: Seconds between looks: during a run, when memory is short, and with nothing running.
_BUSY, _TIGHT, _IDLE = 0.2, 0.03, 0.6
#: The share of time that sampling may take. With many processes it is done less often.
_SAMPLING_SHARE = 0.006


@dataclass(frozen=True)
class HostStats:
    """What the dashboard shows of one machine."""

    stats: Stats
    #: By pid, its recent private memory.
    trends: dict[int, list[int]]


class Monitor:
    def __init__(self) -> None:
        self.history = SampleHistory()
        self.warnings: dict[Topic, str] = {}
        #: Each is called in the monitor's thread after every sample.
        self.viewers: list[Callable[[], None]] = []
        self.runs: list[Any] = []
        #: What to do with a run that has passed a limit.
        self.on_breach: Callable[[Any, guards.Breach], None] = _stop
        #: Tells the user, as a run starts, of what happened between runs.
        self.on_incident: Callable[[str], None] = warn
        self.latest: Sample | None = None
        self._sampler = Sampler()
        self._lock = threading.RLock()
        self._sampling = threading.RLock()
        self._running = False
        self._sample_after = self._warn_after = 0.0
        self._memory: system.Memory | None = None
        self._most = 0
        self._incident: str | None = None

    def watch(self, run: Guarded) -> None:
        if run.options.site:
            run.options.site.watch(run)
        known = self.latest.processes if self.latest else {}
        for seat in guards.seats_here(run):
            if process := known.get(seat.worker.child.pid):
                seat.private_before = process.private_bytes
        with self._lock:
            if not self.runs:
                self.history.drop_warnings()
                self.warnings = {}
            self.runs = [*self.runs, run]
            self._most = self._most if run.options.site else run.options.process_budget
            self.start()
        if incident := self._incident:
            self._incident = None
            self.on_incident(incident)

    def unwatch(self, run: Guarded) -> None:
        if run.options.site:
            run.options.site.unwatch(run)
        with self._lock:
            self.runs = [other for other in self.runs if other is not run]

    def start(self) -> None:
        with self._lock:
            if not self._running:
                threading.Thread(target=self._loop, name="nbpar-monitor", daemon=True).start()
                self._running = True

    def stats(self, *, exact: bool = False, received: int = 0) -> Stats:
        """Unless ``exact``, from the latest sample. A host's segments are those it ``received``."""
        sample = self.latest
        if exact or sample is None:
            sample = self._sample(Tree(os.getpid()), exact=exact)
        ranks = {worker.child.pid: worker.rank for worker in POOL.workers()}
        found = (sample.processes.get(pid) for pid in sample.tree.below([sample.tree.root]))
        kernel, *others = (dataclasses.replace(p, rank=ranks.get(p.pid)) for p in found if p)
        segments, memory = (
            POOL.segment_cache.sizes(),
            (None if exact else self._memory) or system.memory(),
        )
        total = sample.memory([kernel.pid], 0) + sample.memory(
            [p.pid for p in others], sum(segments) + received
        )
        shm_used, shm_limit = usage.dev_shm() or (None, None)
        return Stats(
            kernel,
            others,
            total,
            memory.limit,
            max(0, memory.limit - memory.used),
            memory.source,
            len(segments),
            sum(segments),
            shm_used,
            shm_limit,
            sum(pid in sample.processes for pid in guards.budgeted(sample.tree)),
            max(
                (run.options for run in self.runs),
                default=POOL.options,
                key=lambda o: o.process_budget,
            ).process_budget,
            list(self.warnings.values()),
        )

    def host_stats(self, received: int = 0) -> HostStats:
        stats = self.stats(received=received)
        pids = [process.pid for process in (stats.kernel, *stats.processes)]
        return HostStats(stats, {pid: self.history.sparkline(pid) for pid in pids})

    def _sample(self, tree: Tree, *, exact: bool = False) -> Sample:
        with self._sampling:
            self.latest = self._sampler.sample(tree, exact=exact)
            return self.latest

    def _loop(self) -> None:
        pause = _BUSY / 2
        try:
            while True:
                # In short naps, so that a run which starts during a long pause is soon seen.
                for _ in range(max(1, round(pause / _BUSY))):
                    time.sleep(min(pause, _BUSY))
                    if self.runs:
                        break
                with self._lock:
                    if not (self.runs or self.viewers or POOL.workers()):
                        self._running, self.latest, self.warnings = False, None, {}
                        self._memory = None
                        return
                pause = _BUSY
                try:
                    pause = self._look(self.runs)
                except OSError:
                    continue  # out of descriptors; perhaps not next time
                except Exception as error:  # The guards must outlast one bad look.
                    self._incident = f"nbpar's monitor missed a look at the workers: {error!r}"
        except BaseException:
            self._running = False
            raise

    def _look(self, runs: list[Guarded]) -> float:
        tree = Tree(os.getpid())
        self._check_processes(list(filter(guards.seats_here, runs)), tree)
        if not (runs or self.viewers):
            self.warnings = {}
            return _IDLE
        memory = self._memory = system.memory()
        tight = memory.spare < 4 * memory.margin or any(
            run.options.max_memory and run.peak_memory > run.options.max_memory / 2 for run in runs
        )
        if time.monotonic() >= self._sample_after or memory.spare < 0:
            spent = time.thread_time()
            sample = self._sample(tree)
            spent = time.thread_time() - spent
            self._sample_after = time.monotonic() + (
                0 if tight else min(1.0, spent / _SAMPLING_SHARE - _BUSY)
            )
            self._check_memory(runs, sample, memory)
            self._note_trends(runs, sample, memory)
            for viewer in list(self.viewers):
                viewer()
        return _TIGHT if tight and runs else _BUSY

    def check_now(self, run: Guarded) -> None:
        """For an alarm that the thread has not yet seen, in a run that may be about to end."""
        self._check_processes([run], Tree(os.getpid()))

    def _check_processes(self, runs: list[Guarded], tree: Tree) -> None:
        most = max((run.options.process_budget for run in runs), default=self._most)
        guilty = [run for run in runs if guards.alarmed(run)]
        # Inside a worker, the outer notebook keeps the count.
        if (
            not guilty
            and most
            and not budget.current()
            and tree.exceeds(most, guards.budgeted(tree))
        ):
            time.sleep(0.02)  # Workers that were just replaced may not have ended yet.
            tree = Tree(os.getpid())
            if not tree.exceeds(most, guards.budgeted(tree)):
                return
            parents = [run for run in runs if any(map(tree.children.get, guards.pids_of(run)))]
            guilty = parents or runs
            if not guilty:
                POOL.strike([w for w in list(POOL.idle) if tree.children.get(w.child.pid)])
                self._incident = (
                    f"Processes left by an earlier run grew to more than {most}, and were killed."
                )
        for run in guilty:
            self.on_breach(run, guards.bomb(run, tree, most))

    def _check_memory(self, runs: list[Guarded], sample: Sample, memory: system.Memory) -> None:
        if memory.spare >= 0 and guards.over_limit(runs, sample, memory):
            sample = self._sample(sample.tree, exact=True)  # Stop nothing on an estimate.
        for run in runs:
            run.peak_memory = max(run.peak_memory, guards.memory_of(run, sample))
        if guilty := guards.over_limit(runs, sample, memory):
            self.on_breach(guilty, guards.overuse(guilty, sample, memory))

    def _note_trends(self, runs: list[Guarded], sample: Sample, memory: system.Memory) -> None:
        names = {sample.tree.root: "the notebook"}
        names |= {w.child.pid: f"worker {w.rank}" for w in POOL.workers() if w.greeted}
        names |= {
            seat.worker.child.pid: seat.title
            for run in runs
            for seat in guards.seats_here(run)
            if seat.worker.greeted
        }
        loading = [w.child.pid for w in POOL.workers() if w.status.fields[STAGE] == Stage.LOADING]
        self.history.add(sample, loading)
        if time.monotonic() < self._warn_after:
            return
        self._warn_after = time.monotonic() + 1
        rooms = [
            run.options.max_memory - guards.memory_of(run, sample)
            for run in runs
            if run.options.max_memory
        ]
        self.warnings = self.history.warnings(sample, names, min(rooms, default=memory.spare))


def _stop(run: Any, breach: guards.Breach) -> None:
    if run.verdict is None:
        if isinstance(breach, guards.Bomb):
            budget.pass_up(breach.too_deep)
        run.verdict = guards.verdict(run, breach)
        if seats := guards.seats_here(run):
            POOL.strike([seat.worker for seat in seats])


MONITOR = Monitor()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: vars(MONITOR).update(vars(Monitor())))
