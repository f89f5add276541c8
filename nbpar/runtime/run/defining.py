"""This module pickles a run's task, and gives back the workers that its data leaves no room for."""

import contextlib
import time

from nbpar import units
from nbpar.runtime.common.hooks import hooks_of
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.gpus import worker_count
from nbpar.runtime.held.cleared_caches import CLEARED_CACHES
from nbpar.runtime.sync.setups import SETUPS
from nbpar.transfer.costs import VariableCost
from nbpar.transfer.held.offers import OFFERS
from nbpar.transfer.held.selection import HeldSelection
from . import guard_errors
from .run import Run


def define(
    run: Run, task: Task, cleanup: contextlib.ExitStack
) -> tuple[list[VariableCost], frozenset[str]]:
    """Return what the variables cost, and the keys of the values that the workers may hold."""
    began, workers, sender = time.perf_counter(), run.workers, run.sender
    held = _define_task(run, task)
    if read_by_setups := sender.variables((), SETUPS.reads()):
        sender.define(read_by_setups)
    _limit_to_gpus(run)
    backend, members = workers.lease.backend, [handle.worker for handle in workers.handles]
    for wrapper in task.wrappers:
        sender.define(wrapper.prepared(lambda: backend.rendezvous(members, cleanup)))
    workers.timeline.note_variables(costs := sender.sent(), began)
    _limit_to_memory(run, costs)
    guard_errors.require_room_for_copies(costs, workers)
    return costs, held


def _define_task(run: Run, task: Task) -> frozenset[str]:
    sender, lease, selection = run.sender, run.workers.lease, HeldSelection(run.sender.digest_of)
    # A pool's workers may keep what they are given, and a loop's have checks of their own.
    is_plain = lease.may_hold and not (run.background or hooks_of(task.function).isolated)
    if is_plain and not (run.options.max_memory or lease.backend.remote):
        sender.held = selection
        CLEARED_CACHES.retire_compiled(sender.namespace)
    try:
        lease.define(task, sender)
    finally:
        sender.held = None
    selection.retire_exposed()
    plain = ((each.offer.key, each.value) for each in selection.containers())
    return frozenset(OFFERS.for_run(plain, sender.namespace))


def _limit_to_gpus(run: Run) -> None:
    """If GPU data has been pickled and the user chose no number of workers, keep only a few."""
    workers, lease = run.workers, run.workers.lease
    is_free = run.options.workers is None and lease.may_shrink
    if not is_free or run.background or lease.backend.remote:
        return
    are_ranks = not run.scheduler.many_per_worker
    most = worker_count.most_workers(run.sender.definitions, are_ranks=are_ranks)
    if most is not None and most < workers.size:
        workers.shrink_to(most)
        run.console.hint(
            f"the data is on a GPU, so the run uses {units.count(most, 'worker')}. "
            "To choose the number, pass --workers (workers=)."
        )


def _limit_to_memory(run: Run, costs: list[VariableCost]) -> None:
    """Give back the workers that have no room for what is sent, if the run can do without."""
    workers = run.workers
    if not workers.shortage.may_shrink or workers.lease.backend.remote:
        return
    # Each copy is larger than its pickle, and the guard stops more workers if that matters.
    if 0 < (fitting := guard_errors.workers_that_fit(costs, workers)) < workers.size:
        run.console.hint(
            f"there is no room for the data in {workers.size} workers, "
            f"so the run uses {units.count(fitting, 'worker')}."
        )
        workers.shrink_to(fitting)
