"""The monitor is a thread that samples the process tree, and applies the guard on memory.

It is a thread, and not part of a run's wait loop, so that the guard also holds while the reader
of an imap is away. The `watchdog`, which guards the number of processes, runs for as long as it does.
"""

import atexit
import contextlib
import dataclasses
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from nbpar import system
from nbpar.errors import warn
from nbpar.runtime.common.options import DEFAULTS
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.pool.guarded import GuardedRun
from nbpar.runtime.pool.local import POOL
from nbpar.system import usage
from nbpar.system.tree import Tree
from nbpar.transfer.memory.mappings import received_bytes
from nbpar.watch.history import SampleHistory
from nbpar.watch.leaks import LeakFinder
from nbpar.watch.sampler import Sample, Sampler
from nbpar.watch.stats import HostStats, Stats
from . import guards
from .growth import RunGrowth
from .observations import observe
from .watchdog import Watchdog

#: The seconds between checks during a run, when memory is short, and with nothing running.
_BUSY_PAUSE, _TIGHT_PAUSE, _IDLE_PAUSE = 0.2, 0.03, 0.6
#: The share of time that sampling may take. With many processes it is done less often.
_SAMPLING_SHARE = 0.006
#: Python's exit waits at most this many seconds for a check to end.
_EXIT_SECONDS = 5.0


class Monitor:
    """This owns the thread, which starts with the first run and ends with the last worker."""

    def __init__(self) -> None:
        self.history = SampleHistory()
        #: Each is called in the monitor's thread after every sample.
        self.viewers: list[Callable[[], None]] = []
        #: This list is replaced and never changed, so any thread may read it.
        self.runs: list[GuardedRun] = []
        #: When a run starts, this tells the user of what happened since the last one.
        self.on_incident: Callable[[str], None] = warn
        self.latest: Sample | None = None
        self._sampler = Sampler()
        self._lock = threading.RLock()
        self._sampling = threading.RLock()
        #: The thread holds this while it has the runs in its variables.
        self._checking = threading.Lock()
        self._running = False
        self._sample_after = 0.0
        #: What is known of each run's past. The keys are weak, since a run holds the user's data.
        self._growth = weakref.WeakKeyDictionary[GuardedRun, RunGrowth]()
        self._leaks = weakref.WeakKeyDictionary[GuardedRun, LeakFinder]()
        self._memory: system.Memory | None = None
        self._incident: str | None = None
        self.watchdog = Watchdog(lambda: self.runs, self._note_incident)

    def _note_incident(self, text: str) -> None:
        self._incident = text

    @property
    def warnings(self) -> dict[str, str]:
        """By topic, the current warnings about figures that keep climbing."""
        finders = filter(None, map(self._leaks.get, self.runs))
        return {topic: text for finder in finders for topic, text in finder.warnings.items()}

    def watch(self, run: GuardedRun) -> None:
        known, workers = self.latest.processes if self.latest else {}, run.local_workers()
        for worker in workers.values():
            if process := known.get(worker.child.pid):
                worker.private_before = process.private_bytes
        with self._lock:
            self.runs = [*self.runs, run]
            if workers:
                self.watchdog.latest_limit = run.options.process_budget
            self.start()
        if incident := self._incident:
            self._incident = None
            self.on_incident(incident)

    def unwatch(self, run: GuardedRun) -> None:
        with self._lock:
            self.runs = [other for other in self.runs if other is not run]

    def start(self) -> None:
        with self._lock:
            if not self._running:
                ended, count = threading.Event(), self.watchdog.count_until
                threading.Thread(None, self._loop, "nbpar-monitor", (ended,), daemon=True).start()
                self._running = True
                threading.Thread(None, count, "nbpar-watchdog", (ended,), daemon=True).start()

    def finish_checks(self) -> None:
        """Wait until neither thread holds a run that has ended.

        Python freezes both threads at its exit. A run that one held would keep a script's variables
        from being finalized, and so keep its open files from being flushed.
        """
        for lock in (self._checking, self.watchdog.counting):
            if lock.acquire(timeout=_EXIT_SECONDS):
                lock.release()

    def stats(self, *, exact: bool = False, received: int = 0) -> Stats:
        """Return the figures, from the latest sample unless they must be ``exact``.

        On a host of a cluster, ``received`` is the size of the segments that came from the kernel.
        """
        sample = self.latest
        if exact or sample is None:
            sample = self._sample(Tree(os.getpid()), exact=exact)
        own: dict[int, dict[str, Any]] = {
            w.child.pid: {"rank": w.rank, "gpu_memory": w.status.gpu_memory} for w in POOL.workers()
        }
        found = (sample.processes.get(pid) for pid in sample.tree.below([sample.tree.root]))
        kernel, *others = (dataclasses.replace(p, **own.get(p.pid, {})) for p in found if p)
        segments = SEGMENT_CACHE.sizes()
        memory = (None if exact else self._memory) or system.memory()
        descendants = sample.memory([p.pid for p in others], sum(segments) + received)
        shm_used, shm_limit = usage.dev_shm() or (None, None)
        budgets = [run.options.process_budget for run in self.runs]
        return Stats(
            kernel=kernel,
            processes=others,
            total_bytes=sample.memory([kernel.pid], 0) + descendants,
            limit_bytes=memory.limit,
            free_bytes=max(0, memory.limit - memory.used),
            limited_by=memory.source,
            segments=len(segments),
            segment_bytes=sum(segments),
            dev_shm_bytes=shm_used,
            dev_shm_limit=shm_limit,
            procs=sum(pid in sample.processes for pid in guards.budgeted(sample.tree)),
            max_procs=max(budgets or [DEFAULTS.options.process_budget]),
            warnings=list(self.warnings.values()),
        )

    def host_stats(self, received: int = 0) -> HostStats:
        stats = self.stats(received=received)
        pids = [process.pid for process in (stats.kernel, *stats.processes)]
        return HostStats(stats, {pid: self.history.sparkline(pid) for pid in pids})

    def _sample(self, tree: Tree, *, exact: bool = False) -> Sample:
        with self._sampling:
            self.latest = self._sampler.sample(tree, exact=exact, held=received_bytes())
            return self.latest

    def _loop(self, ended: threading.Event) -> None:
        pause = _BUSY_PAUSE / 2
        try:
            while True:
                self._sleep(pause)
                with self._lock:
                    if not (self.runs or self.viewers or POOL.workers()):
                        self._running, self.latest, self._memory = False, None, None
                        return
                pause = _BUSY_PAUSE
                try:
                    with self._checking:
                        pause = self._check(self.runs)
                except OSError:
                    continue  # No descriptor was left, but there may be one next time.
                except Exception as error:  # The guard must outlast one failed check.
                    self._incident = f"nbpar's monitor missed a look at the workers: {error!r}"
        except BaseException:
            self._running = False
            raise
        finally:
            ended.set()

    def _sleep(self, seconds: float) -> None:
        """Sleep, but wake when a run starts or when memory that was nearly short runs out."""
        memory, end = self._memory, time.monotonic() + seconds
        is_tight = bool(self.runs and memory and memory.spare < _danger_zone(memory))
        while (left := end - time.monotonic()) > 0:
            time.sleep(min(left, _TIGHT_PAUSE if is_tight else _BUSY_PAUSE))
            with contextlib.suppress(OSError):  # No descriptor may be left to read it with.
                if self.runs and (not is_tight or system.memory().spare < 0):
                    return

    def _check(self, runs: list[GuardedRun]) -> float:
        """Look at the memory once, and return the seconds until the next time."""
        if not (runs or self.viewers):
            return _IDLE_PAUSE
        memory = self._memory = system.memory()
        tight = any(
            run.options.max_memory and run.peak_memory > run.options.max_memory / 2 for run in runs
        )
        if time.monotonic() >= self._sample_after or memory.spare < 0:
            began = time.thread_time()
            sample = self._sample(Tree(os.getpid()))
            # The exact readings have a share of their own.
            spent = time.thread_time() - began - self._sampler.exact_seconds
            rest = min(1.0, spent / _SAMPLING_SHARE - _BUSY_PAUSE)
            self._sample_after = time.monotonic() + (0 if tight else rest)
            self._check_memory(runs, sample, memory)
            self.history.add(sample)
            for run in runs:
                self._leaks.setdefault(run, LeakFinder()).add(observe(run, sample, memory))
            for viewer in list(self.viewers):
                viewer()
        return _TIGHT_PAUSE if tight and runs else _BUSY_PAUSE

    def _check_memory(self, runs: list[GuardedRun], sample: Sample, memory: system.Memory) -> None:
        if memory.spare >= 0 and guards.over_own_limit(runs, sample):
            sample = self._sample(sample.tree, exact=True)  # Stop nothing on an estimate.
        for run in runs:
            run.note_memory(guards.memory_of(run, sample))
            self._growth.setdefault(run, RunGrowth()).update(run, sample, memory)
        guilty = guards.over_own_limit(runs, sample)
        if not guilty and memory.spare < 0:
            # A run's own limit replaces the machine's.
            grown = {run: self._growth[run].total for run in runs if not run.options.max_memory}
            suspects = [run for run in grown if grown[run] > guards.NEGLIGIBLE_BYTES]
            guilty = max(suspects, key=grown.__getitem__, default=None)
        if guilty and (breach := self._growth[guilty].breach(guilty, sample, memory)):
            guilty.on_breach(breach)


def _danger_zone(memory: system.Memory) -> int:
    """Return the spare bytes below which workers could use up the rest between two checks."""
    return max(4 * memory.margin, 4 << 30 if memory.kills_all else 0)


MONITOR = Monitor()
atexit.register(MONITOR.finish_checks)
system.after_fork(lambda: Monitor.__init__(MONITOR))
