"""This module picks out of a sample what the search for leaks needs to know of one run."""

import time
from collections.abc import Iterator

from nbpar import system
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.status_page import Stage
from nbpar.runtime.pool.guarded import GuardedRun
from nbpar.runtime.pool.worker import Worker
from nbpar.watch.leaks import Observation, ProcessReading
from nbpar.watch.sampler import Sample
from . import guards


def _readings(worker: Worker, sample: Sample) -> Iterator[ProcessReading]:
    """Yield the readings of a worker and of its descendants."""
    status, own_pid = worker.status, worker.child.pid
    is_importing = bool(status.importing) and status.stage == Stage.RUNNING
    is_loading = not worker.greeted or status.stage == Stage.LOADING
    for pid in sample.tree.below([own_pid]):
        if process := sample.processes.get(pid):
            name, memory = f"process {pid} of {worker.title}", 0
            if pid == own_pid:
                name, memory = worker.title, guards.private_bytes(worker, sample)
            fds = process.fds, process.fd_limit
            yield ProcessReading(pid, name, memory, *fds, status.item, is_importing, is_loading)


def observe(run: GuardedRun, sample: Sample, memory: system.Memory) -> Observation:
    root, room, live = sample.processes[sample.tree.root], memory.spare, guards.pids_of(run)
    if limit := run.options.max_memory:
        room = limit - guards.memory_of(run, sample)
    fds = root.fds - len(SEGMENT_CACHE.sizes())
    workers = [worker for worker in run.local_workers().values() if worker.child.pid in live]
    return Observation(
        when=time.monotonic(),
        kernel=ProcessReading(
            root.pid, "the notebook", root.private_bytes, fds, root.fd_limit, run.done
        ),
        workers=[reading for worker in workers for reading in _readings(worker, sample)],
        room=room,
        kernel_room=memory.spare,
        seconds_left=run.seconds_left,
        collects_results=run.result_bytes() > 0,
    )
