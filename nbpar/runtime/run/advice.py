"""This module advises the user on a run that works, but perhaps not as they expect."""

from nbpar import units
from nbpar.errors import warn
from nbpar.runtime.common import shard_check
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.gpus.lost_writes import with_reason
from nbpar.runtime.worker import lost_writes
from nbpar.transfer.costs import VariableCost
from .run import Run

#: A variable that costs each worker this many bytes gets a hint.
_LARGE_COPY = 8 << 20


def before_run(run: Run, costs: list[VariableCost]) -> None:
    for cost in costs if run.workers.size > 1 else ():
        if cost.copied >= _LARGE_COPY:
            aim = "hold it once" if cost.remedy == "nbpar.share" else "send it only once"
            run.console.hint(
                f"`{cost.label}` is copied into every worker ({units.size(cost.copied)} pickled, and more "
                f"in memory). To {aim}: {cost.label} = {cost.remedy}({cost.label})"
            )


def after_run(run: Run, task: Task) -> None:
    reports = run.workers.reports
    if run.options.profile:
        run.console.hint("to see the profile, run %nbpar report, or print(nbpar.report()).")
    shard_check.compare([report.shard_checksums for report in reports])
    if any(report.items_changed for report in reports):
        warn(lost_writes.ITEMS_WARNING)

    mutated = {name for report in reports for name in report.mutated}
    rebound = {name for report in reports for name in report.rebound} - task.assigned
    if lost := (mutated | rebound) - task.returned:
        if isinstance(task.function, Cell):
            remedy = f"Use --out {min(lost).partition('.')[0]} to get each rank's copy."
            text = lost_writes.variables_warning(lost, remedy)
        else:
            text = lost_writes.variables_warning(lost)
        warn(with_reason(text, run.workers.sender.definitions))

    if used := lost_writes.quoted({name for report in reports for name in report.used_generators}):
        if run.scheduler.splits_generators:
            run.console.hint(
                f"{used} got a separate random stream in each worker. "
                "Pass seed= for results that repeat."
            )
        elif len(reports) > 1:
            run.console.hint(
                f"every rank had the same copy of {used}, and drew the same numbers. "
                "For different ones, seed a generator with `rank`."
            )
