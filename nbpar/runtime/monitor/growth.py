"""This module finds what has taken memory during a run: a worker, the kernel, or another program."""

import time
from typing import NamedTuple

from nbpar import system
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.pool.guarded import Culprit, GuardedRun, MemoryBreach
from nbpar.runtime.pool.local import POOL
from nbpar.watch.sampler import Sample
from . import guards

#: A run that has done nothing for this many seconds is not why the kernel grows.
_PAUSED_AFTER = 10.0
#: Results take at most about this many times the size of their pickles.
_UNPICKLED_RATIO = 16
#: The memory of a worker that is ending looks like another program's for up to this many seconds.
_SETTLING = 1.0


class _Outside(NamedTuple):
    """These are the bytes that the kernel uses, and that all programs but nbpar's use."""

    kernel: int
    others: int


def _outside(run: GuardedRun, sample: Sample, memory: system.Memory) -> _Outside:
    kernel = sample.processes[sample.tree.root].private_bytes
    pool = [*POOL.helper_pids(), *(worker.child.pid for worker in POOL.workers())]
    segments = max(sum(SEGMENT_CACHE.sizes()), run.shared_bytes())
    workers = sample.memory(list(set(sample.tree.below(pool))), segments)
    return _Outside(kernel, max(0, memory.used - kernel - workers))


class RunGrowth:
    """This compares the memory now with what it was when the monitor first saw a run."""

    def __init__(self) -> None:
        #: The bytes by which the run has made its workers and the kernel grow.
        self.total = 0
        self._before: _Outside | None = None
        self._by_rank: dict[int, int] = {}
        self._done, self._active_at = 0, time.monotonic()
        #: When there last was room, or something other than another program was to blame.
        self._others_cleared_at = self._active_at

    def update(self, run: GuardedRun, sample: Sample, memory: system.Memory) -> None:
        workers, now = run.local_workers(), time.monotonic()
        self._before = self._before or _outside(run, sample, memory)
        if memory.spare >= 0:
            self._others_cleared_at = now
        self._by_rank = {}
        for rank, worker in workers.items():
            private = guards.private_bytes(worker, sample)
            # The earlier figure is from the last run, whose memory may have been freed since.
            worker.private_before = min(worker.private_before, private)
            self._by_rank[rank] = private - worker.private_before
        if run.done != self._done or any(w.status.stage != Stage.IDLE for w in workers.values()):
            self._done, self._active_at = run.done, now
        kernel = sample.processes[sample.tree.root].private_bytes - self._before.kernel
        if now - self._active_at > _PAUSED_AFTER:
            kernel = 0
        self.total = sum(self._by_rank.values()) + max(kernel, run.result_bytes())

    def _culprit(self, run: GuardedRun, now: _Outside, memory: system.Memory) -> Culprit:
        assert self._before
        results = run.result_bytes()
        grown = {Culprit.RESULTS: results, Culprit.WORKER: sum(self._by_rank.values())}
        if not run.options.max_memory:  # Only the run's own memory counts against that.
            kernel = now.kernel - self._before.kernel
            is_results = results * _UNPICKLED_RATIO > kernel and results > 0
            grown[Culprit.RESULTS if is_results else Culprit.KERNEL] = max(kernel, results)
            if sum(grown.values()) < memory.margin:  # Memory was nearly short without the run.
                return Culprit.KERNEL if now.kernel > now.others else Culprit.OTHER_PROGRAMS
            # When the system only says that memory is full, the others' share is not known.
            if memory.used != memory.limit:
                grown[Culprit.OTHER_PROGRAMS] = now.others - self._before.others
        return max(grown, key=grown.__getitem__)

    def breach(self, run: GuardedRun, sample: Sample, memory: system.Memory) -> MemoryBreach | None:
        """Blame what grew most, or return None if it is too early to tell.

        The workers count together, and the one that grew most is named.
        """
        assert self._before
        before, now = self._before, _outside(run, sample, memory)
        culprit, used = self._culprit(run, now, memory), guards.memory_of(run, sample)
        if culprit is not Culprit.OTHER_PROGRAMS:
            self._others_cleared_at = time.monotonic()
        elif time.monotonic() - self._others_cleared_at < _SETTLING:
            return None
        rank = max(self._by_rank, key=self._by_rank.__getitem__, default=None)
        if culprit is Culprit.WORKER and rank is not None:
            worker = run.local_workers()[rank]
            sizes = worker.private_before, guards.private_bytes(worker, sample)
            children = len(sample.tree.below([worker.child.pid])) - 1
            return MemoryBreach(rank, used, memory, *sizes, children)
        sizes = {
            Culprit.KERNEL: (before.kernel, now.kernel),
            Culprit.OTHER_PROGRAMS: (before.others, now.others),
        }.get(culprit, (0, max(0, now.kernel - before.kernel)))
        return MemoryBreach(None, used, memory, *sizes, culprit=culprit, local_rank=rank)
