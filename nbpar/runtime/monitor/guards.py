"""The limits on a run's processes and memory, and what the user is told when one is passed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from nbpar import system, units
from nbpar.errors import ForkBombError, MemoryLimitError, NbparError
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.status_page import ALARM, TOO_DEEP
from nbpar.runtime.pool.local import POOL, Worker
from nbpar.runtime.run import failures
from nbpar.runtime.run.worker_handle import State, WorkerHandle
from nbpar.system.tree import Tree
from nbpar.transfer.costs import VariableCost
from nbpar.watch import budget, tree_text
from nbpar.watch.sampler import Sample

if TYPE_CHECKING:
    from nbpar.runtime.run.run import Run

#: A run that has grown by less than this is not why memory is short.
_INNOCENT = 32 << 20
#: A worker that has finished more chunks than this before it is too large may be leaking.
_SEVERAL = 3


class _Data(Protocol):
    @property
    def shared_bytes(self) -> int: ...


class Guarded(Protocol):
    """A run, or on a host of a cluster, that host's part of one."""

    options: Options
    seats: list[WorkerHandle]
    held: int
    peak_memory: int

    @property
    def sender(self) -> _Data: ...


class Bomb(NamedTuple):
    rank: int
    most: int
    too_deep: bool
    drawing: str


class Overuse(NamedTuple):
    #: The worker that grew most; None if the results did.
    rank: int | None
    used: int
    memory: system.Memory
    before: int = 0
    now: int = 0
    children: int = 0


#: What a monitor saw, as plain data: it may be on another machine than the run.
Breach = Bomb | Overuse


def seats_here(run: Guarded) -> list[WorkerHandle]:
    return [seat for seat in run.seats if seat.worker.host is None]


def pids_of(run: Guarded) -> list[int]:
    return [seat.worker.child.pid for seat in seats_here(run) if seat.state is not State.GONE]


def strays(tree: Tree) -> list[int]:
    """Processes that a worker started and that have lost their parent."""
    supervisor, template = POOL.helpers()
    known = {template, *(worker.child.pid for worker in POOL.workers())}
    return [pid for pid in tree.children.get(supervisor, ()) if pid not in known]


def budgeted(tree: Tree) -> list[int]:
    """The processes that count against the budget: all that nbpar started, except idle workers."""
    idle = {worker.child.pid for worker in list(POOL.idle)}
    family = tree.below([*(worker.child.pid for worker in POOL.workers()), *strays(tree)])
    return [pid for pid in family if pid not in idle]


def alarmed(run: Guarded) -> WorkerHandle | None:
    return next((seat for seat in seats_here(run) if seat.worker.status.fields[ALARM]), None)


def bomb(run: Guarded, tree: Tree, most: int) -> Bomb:
    seat = alarmed(run) or max(run.seats, key=lambda seat: len(tree.below([seat.worker.child.pid])))
    families = {s.title: tree.children.get(s.worker.child.pid, []) for s in run.seats}
    drawing = tree_text.draw(tree, {**families, "detached from their parents": strays(tree)})
    return Bomb(seat.rank, most, seat.worker.status.fields[ALARM] == TOO_DEEP, drawing)


def memory_of(run: Guarded, sample: Sample) -> int:
    """Its workers and their descendants, the data sent to them, and the results so far."""
    return sample.memory(sample.tree.below(pids_of(run)), run.sender.shared_bytes) + run.held


def _private(seat: WorkerHandle, sample: Sample) -> int:
    family = sample.tree.below([seat.worker.child.pid])
    return sum(sample.processes[pid].private_bytes for pid in family if pid in sample.processes)


def growth(run: Guarded, sample: Sample) -> int:
    return run.held + sum(
        max(0, _private(seat, sample) - seat.private_before) for seat in seats_here(run)
    )


def over_limit(runs: Sequence[Guarded], sample: Sample, memory: system.Memory) -> Guarded | None:
    """The run to stop, if any. An explicit limit replaces the default one."""
    for run in runs:
        if run.options.max_memory and memory_of(run, sample) > run.options.max_memory:
            return run
    if memory.spare >= 0:
        return None
    suspects = [r for r in runs if not r.options.max_memory and growth(r, sample) > _INNOCENT]
    return max(suspects, key=lambda run: growth(run, sample), default=None)


def overuse(run: Guarded, sample: Sample, memory: system.Memory) -> Overuse:
    used, seats = memory_of(run, sample), seats_here(run)
    if not seats or run.held > growth(run, sample) / 2:
        return Overuse(None, used, memory)
    seat = max(seats, key=lambda seat: _private(seat, sample) - seat.private_before)
    children = len(sample.tree.below([seat.worker.child.pid])) - 1
    return Overuse(seat.rank, used, memory, seat.private_before, _private(seat, sample), children)


def verdict(run: Run, breach: Breach) -> NbparError:
    return _fork_bomb(run, breach) if isinstance(breach, Bomb) else _memory_limit(run, breach)


def _activity(run: Run, seat: WorkerHandle) -> str:
    subject = "" if run.ranked else run.subject(seat)
    subject = subject or "your code" * (seat.state is State.BUSY)
    return f"{seat.title} was {seat.state.value} {subject}".strip()


def _fork_bomb(run: Run, breach: Bomb) -> ForkBombError:
    seat = run.seats[breach.rank]
    remedy = "Look for code that starts a copy of itself."
    if not breach.too_deep:
        remedy = "Look for a loop or recursion that starts processes. If you need them all, raise --max-procs (max_procs=)."
    return ForkBombError(
        f"{budget.reason(breach.most, too_deep=breach.too_deep)}, so the run was stopped with all its processes.\n"
        f"  {_activity(run, seat)}.{failures.last_line(seat, run.reporter)}\n"
        + (breach.drawing and f"  The processes, a line for each generation:\n{breach.drawing}\n")
        + f"  {remedy}"
    )


def _memory_limit(run: Run, breach: Overuse) -> MemoryLimitError:
    limit, memory = run.options.max_memory, breach.memory
    if breach.rank is None:
        seat, where = next(iter(run.having(State.BUSY)), run.seats[0]), ""
        grew = f"The results grew to {units.size(run.held)} in {units.count(run.done, 'item')}; {_activity(run, seat)}."
        remedy = "Return less from each item, or handle the results one at a time with nbpar.imap."
    else:
        seat, children = run.seats[breach.rank], breach.children
        where = failures.on(seat.worker.host)
        whose = f" (with {units.count(children, 'child process')})" if children > 0 else ""
        start = f" from {units.size(breach.before)}" if breach.before else ""
        grew = f"{_activity(run, seat)}. Its private memory{whose} grew{start} to {units.size(breach.now)}."
        remedy = f"Use {'fewer workers or ' * (len(run.seats) > 1)}smaller items" + (
            ", or raise --max-memory (max_memory=)." if limit else "."
        )
        if seat.chunks_done > _SEVERAL:
            remedy = f"Look for a list or cache that grows with every item. {remedy}"
    if limit:
        opening = f"The run used {units.size(breach.used)}{where}, more than its limit of {units.size(limit)}"
    else:
        opening = f"The {memory.source} was about to run out of memory ({units.size(memory.used)} of {units.size(memory.limit)}{where})"
    sent = (
        f"\n  The data sent to the workers is {units.size(shared)}."
        if (shared := run.sender.shared_bytes) > _INNOCENT
        else ""
    )
    return MemoryLimitError(
        f"{opening}, so the run was stopped.\n  {grew}{failures.last_line(seat, run.reporter)}{sent}\n  {remedy}"
    )


def require_room_for_copies(
    sent: list[VariableCost], workers: Sequence[Worker], options: Options
) -> None:
    """A variable is at least as large in each worker as its pickle."""
    each = sum(row.copied for row in sent)
    if each * len(workers) <= _INNOCENT:
        return
    for host, count in Counter(worker.host for worker in workers).items():
        memory = options.site.memory(host) if options.site and host else system.memory()
        room = options.max_memory or max(0, memory.spare)
        if (need := count * each) > max(room, _INNOCENT):
            largest = max(sent, key=lambda row: row.copied)
            raise MemoryLimitError(
                f"`{largest.label}` would be copied into each of {units.count(count, 'worker')}{failures.on(host)}: "
                f"{units.size(need)} or more, with room for {units.size(room)}. It was not sent.\n"
                "  Use fewer workers, or keep the data in arrays, tensors or a DataFrame, which are held once."
            )
