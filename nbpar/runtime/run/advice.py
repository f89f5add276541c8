"""What to tell the user after a run that worked, but perhaps not as they expect."""

from __future__ import annotations

from collections.abc import Iterable

from nbpar import units
from nbpar.errors import warn
from nbpar.runtime.common.protocol import Report
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.transfer.costs import VariableCost

from .reporter import Reporter

#: A variable that costs each worker this much earns a hint.
LARGE_COPY = 8 << 20
LOST_ITEMS = "The function changed its items, which were copies; the notebook's did not change. Return them instead."


def _names(labels: Iterable[str]) -> str:
    return ", ".join(f"`{label}`" for label in sorted(labels))


def lost_writes(
    labels: Iterable[str],
    remedy: str = "Return the values from the function instead, or write to an array from nbpar.share.",
) -> str:
    return f"The workers changed their copies of {_names(labels)}; the notebook's did not change. {remedy}"


def on_copy(sent: VariableCost) -> str | None:
    if sent.copied < LARGE_COPY:
        return None
    return (
        f"`{sent.label}` is copied into every worker ({units.size(sent.copied)} pickled, and more "
        f"in memory). To hold it once: {sent.label} = nbpar.share({sent.label})"
    )


def on_reports(task: Task, reports: list[Report], reporter: Reporter, *, ranked: bool) -> None:
    mutated = {label for report in reports for label in report.mutated}
    rebound = {label for report in reports for label in report.rebound} - task.assigned
    if lost := (mutated | rebound) - task.returned:
        if isinstance(task.function, Cell):
            first = min(lost).partition(".")[0]
            warn(lost_writes(lost, f"Use --out {first} to get each rank's copy."))
        else:
            warn(lost_writes(lost))
    if drawn := {label for report in reports for label in report.drawn}:
        if not ranked:
            reporter.hint(
                f"{_names(drawn)} got a separate random stream in each worker. "
                "Pass seed= for results that repeat."
            )
        elif len(reports) > 1:
            reporter.hint(
                f"every rank had the same copy of {_names(drawn)}, and drew the same numbers. "
                "For different ones, seed a generator with `rank`."
            )
