"""This module gives back the workers that a run's data leaves no room for, before the run begins."""

from nbpar import units
from nbpar.runtime.gpus import worker_count
from nbpar.transfer.costs import VariableCost
from . import guard_errors
from .run import Run


def limit_to_gpus(run: Run) -> None:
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


def limit_to_memory(run: Run, costs: list[VariableCost]) -> None:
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
