"""This module decides from a sample whether a run has passed a limit, and which worker did."""

from collections.abc import Sequence

from nbpar import system
from nbpar.runtime.common.status_page import Alarm
from nbpar.runtime.pool.guarded import GuardedRun, MemoryBreach, ProcessBreach
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.system.tree import Tree
from nbpar.watch import tree_text
from nbpar.watch.sampler import Sample

#: Fewer bytes than this are never the reason why memory is short.
NEGLIGIBLE_BYTES = 32 << 20


def pids_of(run: GuardedRun) -> list[int]:
    return [worker.child.pid for worker in run.local_workers().values() if worker in POOL.leased]


def _orphans(tree: Tree) -> list[int]:
    """Return the processes that a worker started and that have lost their parent."""
    supervisor, template = POOL.helper_pids()
    known = {template, *(worker.child.pid for worker in POOL.workers())}
    return [pid for pid in tree.children.get(supervisor, ()) if pid not in known]


def budgeted(tree: Tree) -> list[int]:
    """Return the processes that count against the budget. Idle workers do not count."""
    idle = {worker.child.pid for worker in list(POOL.idle)}
    started = tree.below([*(worker.child.pid for worker in POOL.workers()), *_orphans(tree)])
    return [pid for pid in started if pid not in idle]


def process_breach(run: GuardedRun, tree: Tree, limit: int) -> ProcessBreach:
    """Blame the first worker that was refused a process, or else the one with most descendants."""
    workers = run.local_workers()
    largest = max(workers, key=lambda rank: len(tree.below([workers[rank].child.pid])))
    rank = next((rank for rank, worker in workers.items() if worker.status.alarm), largest)
    children = {w.title: tree.children.get(w.child.pid, []) for w in workers.values()}
    text = tree_text.draw(tree, {**children, "detached from their parents": _orphans(tree)})
    return ProcessBreach(rank, limit, workers[rank].status.alarm == Alarm.TOO_DEEP, text)


def memory_of(run: GuardedRun, sample: Sample) -> int:
    """Return the bytes of a run's processes, the data sent to them, and the results so far."""
    return sample.memory(sample.tree.below(pids_of(run)), run.shared_bytes()) + run.result_bytes()


def _private_bytes(worker: Worker, sample: Sample) -> int:
    pids = sample.tree.below([worker.child.pid])
    return sum(sample.processes[pid].private_bytes for pid in pids if pid in sample.processes)


def _worker_growth(worker: Worker, sample: Sample) -> int:
    return _private_bytes(worker, sample) - worker.private_before


def _growth(run: GuardedRun, sample: Sample) -> int:
    workers = run.local_workers().values()
    return run.result_bytes() + sum(max(0, _worker_growth(worker, sample)) for worker in workers)


def over_memory_limit(
    runs: Sequence[GuardedRun], sample: Sample, memory: system.Memory
) -> GuardedRun | None:
    """Return the run to stop, if any. A run's own limit replaces the machine's."""
    for run in runs:
        if run.options.max_memory and memory_of(run, sample) > run.options.max_memory:
            return run
    if memory.spare >= 0:
        return None
    growth = {run: _growth(run, sample) for run in runs if not run.options.max_memory}
    suspects = [run for run in growth if growth[run] > NEGLIGIBLE_BYTES]
    return max(suspects, key=growth.__getitem__, default=None)


def memory_breach(run: GuardedRun, sample: Sample, memory: system.Memory) -> MemoryBreach:
    """Blame the results if they are most of the growth, or else the worker that grew most."""
    used, workers = memory_of(run, sample), run.local_workers()
    if not workers or run.result_bytes() > _growth(run, sample) / 2:
        return MemoryBreach(None, used, memory)
    rank, worker = max(workers.items(), key=lambda pair: _worker_growth(pair[1], sample))
    now, children = _private_bytes(worker, sample), len(sample.tree.below([worker.child.pid])) - 1
    return MemoryBreach(rank, used, memory, worker.private_before, now, children)
