"""This module builds the errors that say which limit a run has passed, and what to do."""

from collections import Counter

from nbpar import units
from nbpar.errors import ForkBombError, MemoryLimitError
from nbpar.runtime.monitor.guards import NEGLIGIBLE_BYTES
from nbpar.runtime.pool.guarded import MemoryBreach, ProcessBreach
from nbpar.runtime.pool.worker import Host
from nbpar.transfer.costs import VariableCost
from nbpar.watch import budget
from .crashes import last_line
from .scheduler import Scheduler
from .worker_group import WorkerGroup
from .worker_handle import Phase, WorkerHandle

#: A worker that has finished more chunks than this before it is too large may be leaking.
_SEVERAL_CHUNKS = 3


def _on(host: Host | None) -> str:
    return f" on {host.name}" if host else ""


def _activity(handle: WorkerHandle, workers: WorkerGroup, scheduler: Scheduler) -> str:
    item = workers.current_item(handle) if scheduler.many_per_worker else ""
    item = item or "your code" * (handle.phase is Phase.BUSY)
    return f"{handle.title} was {handle.phase.value} {item}".strip()


def too_many_processes(
    breach: ProcessBreach, workers: WorkerGroup, scheduler: Scheduler
) -> ForkBombError:
    handle = workers.handles[breach.rank]
    remedy = "Look for code that starts a copy of itself."
    if not breach.too_deep:
        remedy = "Look for a loop or recursion that starts processes. If you need them all, raise --max-procs (max_procs=)."
    tree = breach.tree and f"  The processes, a line for each generation:\n{breach.tree}\n"
    return ForkBombError(
        f"{budget.reason(breach.limit, too_deep=breach.too_deep)}, so the run was stopped with all its processes.\n"
        f"  {_activity(handle, workers, scheduler)}.{last_line(handle, workers.console)}\n{tree}  {remedy}"
    )


def too_much_memory(
    breach: MemoryBreach, workers: WorkerGroup, scheduler: Scheduler
) -> MemoryLimitError:
    limit, memory, size = workers.options.max_memory, breach.memory, units.size
    if breach.rank is None:
        handle, where = next(iter(workers.having(Phase.BUSY)), workers.handles[0]), ""
        results = f"{size(scheduler.result_bytes)} in {units.count(scheduler.done, 'item')}"
        grew = f"The results grew to {results}; {_activity(handle, workers, scheduler)}."
        remedy = "Return less from each item, or handle the results one at a time with nbpar.imap."
    else:
        handle, children = workers.handles[breach.rank], breach.children
        where = _on(handle.worker.host)
        whose = f" (with {units.count(children, 'child process')})" if children > 0 else ""
        start = f" from {size(breach.before)}" if breach.before else ""
        grew = f"{_activity(handle, workers, scheduler)}. Its private memory{whose} grew{start} to {size(breach.now)}."
        remedy = f"Use {'fewer workers or ' * (workers.size > 1)}smaller items"
        remedy += ", or raise --max-memory (max_memory=)." if limit else "."
        if handle.chunks_done > _SEVERAL_CHUNKS:
            remedy = f"Look for a list or cache that grows with every item. {remedy}"
    if limit:
        opening = f"The run used {size(breach.used)}{where}, more than its limit of {size(limit)}"
    else:
        opening = f"The {memory.source} was about to run out of memory ({size(memory.used)} of {size(memory.limit)}{where})"
    grew += last_line(handle, workers.console)
    if (shared := workers.sender.shared_bytes) > NEGLIGIBLE_BYTES:
        grew += f"\n  The data sent to the workers is {size(shared)}."
    return MemoryLimitError(f"{opening}, so the run was stopped.\n  {grew}\n  {remedy}")


def require_room_for_copies(costs: list[VariableCost], workers: WorkerGroup) -> None:
    """Raise if the variables cannot fit in the workers. Each is at least as large as its pickle."""
    each = sum(cost.copied for cost in costs)
    if each * workers.size <= NEGLIGIBLE_BYTES:
        return
    for host, count in Counter(handle.worker.host for handle in workers.handles).items():
        room = workers.options.max_memory or max(0, workers.lease.backend.memory(host).spare)
        if (need := count * each) > max(room, NEGLIGIBLE_BYTES):
            largest = max(costs, key=lambda cost: cost.copied)
            raise MemoryLimitError(
                f"`{largest.label}` would be copied into each of {units.count(count, 'worker')}{_on(host)}: "
                f"{units.size(need)} or more, with room for {units.size(room)}. It was not sent.\n"
                "  Use fewer workers, or keep the data in arrays, tensors or a DataFrame, which are held once."
            )
