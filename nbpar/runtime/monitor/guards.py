"""This module decides from a sample whether a run has passed a limit, and counts what it uses."""

from collections.abc import Sequence

from nbpar.runtime.common.status_page import Alarm
from nbpar.runtime.pool.guarded import GuardedRun, ProcessBreach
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


def private_bytes(worker: Worker, sample: Sample) -> int:
    """Return the private memory of a worker and its descendants."""
    pids = sample.tree.below([worker.child.pid])
    return sum(sample.processes[pid].private_bytes for pid in pids if pid in sample.processes)


def over_own_limit(runs: Sequence[GuardedRun], sample: Sample) -> GuardedRun | None:
    """Return a run that uses more than its ``max_memory``, if any does."""
    for run in runs:
        if run.options.max_memory and memory_of(run, sample) > run.options.max_memory:
            return run
    return None
