"""This module builds the errors that say which limit a run has passed, and what to do."""

from collections import Counter
from typing import NamedTuple

from nbpar import units
from nbpar.errors import ForkBombError, MemoryLimitError
from nbpar.runtime.monitor.guards import NEGLIGIBLE_BYTES
from nbpar.runtime.pool.guarded import Culprit, MemoryBreach, ProcessBreach
from nbpar.runtime.pool.worker import Host
from nbpar.system import capacity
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
    item = (item or "your code") * (handle.activity is Phase.BUSY)
    return f"{handle.title} was {handle.activity.value} {item}".strip()


def too_many_processes(
    breach: ProcessBreach, workers: WorkerGroup, scheduler: Scheduler
) -> ForkBombError:
    handle = workers.handles[breach.rank]
    remedy = "Look for code that starts a copy of itself."
    if not breach.too_deep:
        remedy = "Look for a loop or recursion that starts processes. If you need them all, raise --max-procs (max_procs=)."
    tree = breach.tree and f"  The processes, a line for each generation:\n{breach.tree}\n"
    lines = last_line(handle, workers.console, with_start=True)
    return ForkBombError(
        f"{budget.reason(breach.limit, too_deep=breach.too_deep)}, so the run was stopped with all its processes.\n"
        f"  {_activity(handle, workers, scheduler)}.{lines}\n{tree}  {remedy}"
    )


def _worker_grew(
    breach: MemoryBreach, handle: WorkerHandle, workers: WorkerGroup
) -> tuple[str, str]:
    """Return what to say of a worker's growth, and the remedy."""
    children, size = breach.children, units.size
    whose = f" (with {units.count(children, 'child process')})" if children > 0 else ""
    start = f" from {size(breach.before)}" if breach.before else ""
    remedy = f"Use {'fewer workers or ' * (workers.size > 1)}smaller items"
    remedy += ", or raise --max-memory (max_memory=)." if workers.options.max_memory else "."
    if handle.chunks_done > _SEVERAL_CHUNKS:
        remedy = f"Look for a list or cache that grows with every item. {remedy}"
    return f"Its private memory{whose} grew{start} to {size(breach.now)}.", remedy


def _something_else_grew(breach: MemoryBreach, *, on_host: bool) -> tuple[str, str]:
    """Return what to say when the memory went neither to the run nor to its results."""
    before, now = units.size(breach.before), units.size(breach.now)
    grew = breach.now - breach.before > NEGLIGIBLE_BYTES
    change = f"grew from {before} to {now}" if grew else f"was already {now}"
    run = f"The run itself has {units.size(breach.used)}."
    if breach.culprit is Culprit.OTHER_PROGRAMS or on_host:
        remedy = "Close other programs, or shut down other notebooks' kernels."
        return f"The memory of other programs {change}. {run}", remedy
    remedy = "Delete variables that you no longer need."
    if grew:
        remedy = "Look for a list or cache in the notebook that grows, or keep less of each result."
    return f"The notebook's own memory {change}. {run}", remedy


def too_much_memory(
    breach: MemoryBreach, workers: WorkerGroup, scheduler: Scheduler
) -> MemoryLimitError:
    limit, memory, size = workers.options.max_memory, breach.memory, units.size
    rank = breach.local_rank if breach.rank is None else breach.rank
    where = "" if rank is None else _on(workers.handles[rank].worker.host)
    if breach.rank is not None:
        handle = workers.handles[breach.rank]
        grew, remedy = _worker_grew(breach, handle, workers)
        grew = (
            f"{_activity(handle, workers, scheduler)}. {grew}{last_line(handle, workers.console)}"
        )
    elif breach.culprit in (Culprit.KERNEL, Culprit.OTHER_PROGRAMS):
        grew, remedy = _something_else_grew(breach, on_host=bool(where))
    else:
        results = size(max(breach.now, scheduler.result_bytes))
        grew = f"The results grew to {results} in {units.count(scheduler.done, 'item')}."
        remedy = "Return less from each item, or handle the results one at a time with nbpar.imap."
    if limit:
        opening = f"The run used {size(breach.used)}{where}, more than its limit of {size(limit)}"
    else:
        figures = f"{size(memory.used)} of {size(memory.limit)}{where}"
        figures += f"; {memory.reason}" if memory.reason else ""
        opening = f"The {memory.source} was about to run out of memory ({figures})"
    if (shared := workers.sender.costs.shared_bytes) > NEGLIGIBLE_BYTES:
        grew += f"\n  The data sent to the workers is {size(shared)}."
    return MemoryLimitError(f"{opening}, so the run was stopped.\n  {grew}\n  {remedy}")


class _Demand(NamedTuple):
    """Each of a host's ``workers`` needs ``each`` bytes, and together they have ``room``."""

    host: Host | None
    workers: int
    each: int
    room: int
    #: Whether these are bytes of Windows's commit, which shared data takes in every worker too.
    is_commit: bool

    @property
    def fitting(self) -> int:
        most = max(self.room, NEGLIGIBLE_BYTES) // max(1, self.each)
        return min(self.workers, most)


def _tightest_demands(costs: list[VariableCost], workers: WorkerGroup) -> list[_Demand]:
    """Return, for each host, the demand that leaves room for the fewest workers."""
    # A copy is at least as large as its pickle.
    copied, shared = sum(cost.copied for cost in costs), sum(cost.shared for cost in costs)
    backend, limit, found = workers.lease.backend, workers.options.max_memory, []
    # Asking for a host's memory takes time, so it is skipped when it cannot matter.
    may_commit = capacity.COMMITS_EACH_VIEW or backend.remote
    matters = (copied + shared * may_commit) * workers.size > NEGLIGIBLE_BYTES
    for host, count in Counter(handle.worker.host for handle in workers.handles).items():
        demands = [_Demand(host, count, 0, 0, False)]
        if matters:
            memory = backend.memory(host)
            demands = [_Demand(host, count, copied, limit or max(0, memory.spare), False)]
            if (spare := memory.commit_spare) is not None:
                demands.append(_Demand(host, count, copied + shared, max(0, spare), True))
        found.append(min(demands, key=lambda demand: demand.fitting))
    return found


def workers_that_fit(costs: list[VariableCost], workers: WorkerGroup) -> int:
    """Return how many of the run's workers have room for what is sent to each. It may be 0."""
    return sum(demand.fitting for demand in _tightest_demands(costs, workers))


def require_room_for_copies(costs: list[VariableCost], workers: WorkerGroup) -> None:
    """Raise if the variables cannot fit in all the workers."""
    for demand in _tightest_demands(costs, workers):
        if demand.fitting < demand.workers:
            raise _no_room(demand, costs)


def _no_room(demand: _Demand, costs: list[VariableCost]) -> MemoryLimitError:
    each_of = f"each of {units.count(demand.workers, 'worker')}{_on(demand.host)}"
    need, room = units.size(demand.workers * demand.each), units.size(demand.room)
    largest = max(costs, key=lambda cost: cost.copied + cost.shared * demand.is_commit)
    if demand.is_commit and largest.shared > largest.copied:
        fewer = f"Use at most {units.count(demand.fitting, 'worker')}"
        return MemoryLimitError(
            f"`{largest.label}` is held once, but Windows reserves memory or page file for it in "
            f"{each_of}: {need}, with room for {room}. It was not sent.\n"
            f"  {fewer if demand.fitting else 'Send a part at a time'}, or enlarge the page file."
        )
    return MemoryLimitError(
        f"`{largest.label}` would be copied into {each_of}: {need} or more, with room for {room}. It was not sent.\n"
        "  Use fewer workers, or keep the data in arrays, tensors or a DataFrame, which are held once."
    )
