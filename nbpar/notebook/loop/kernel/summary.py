"""The one line that says what ran where."""

from __future__ import annotations

from collections.abc import Iterable

from nbpar import units
from nbpar.errors import warn
from nbpar.notebook.loop.analysis.normalize import RESULT
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.runtime.run import reporter


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def unset(names: list[str]) -> str:
    return (
        f"{listed(names)} could not be brought back and {'is' if len(names) == 1 else 'are'} unset"
    )


def warn_of_serial(line: int, problem: str, remedy: str, begun: int = 0, more: str = "") -> None:
    which = f"From iteration {begun} on, the loop" if begun else "The loop"
    text = f"{which} is not parallel, because of line {line}: {problem}. It runs in the notebook"
    warn(f"{text}{more}. {remedy}".strip())


def asides(caches: set[str], shuffled: set[str], lost: list[str]) -> list[str]:
    """What is not as a plain cell would have left it."""
    parts = [f"{listed(caches)} changed in the workers only"] if caches else []
    if shuffled:
        parts.append(f"the workers appended to {listed(sorted(shuffled)[:3])} out of order")
    return [*parts, unset(lost)] if lost else parts


def show(plan: Plan, count: int, workers: int, seconds: float, more: list[str]) -> None:
    """``seconds`` is the notebook's share of the time, if that is worth telling."""
    parts = [f"{units.count(count, 'iteration')} ran in {units.count(workers, 'worker')}"]
    kept, stranded = plan.split_result.kept, plan.split_result.stranded
    if kept and RESULT not in plan.hidden:
        lines = {at for node in kept for at in range(node.lineno, (node.end_lineno or 0) + 1)}
        carried = listed(plan.carried_in(kept))
        took = f", which took {units.duration(seconds)}" if seconds else ""
        parts.append(
            f"{units.numbered('line', lines)} took effect in order in the notebook"
            f"{carried and f' ({carried})'}{took}"
        )
    if kept and not plan.split_result.sent:
        parts.append("that left nothing for the workers, so it was not parallel")
    if private := listed(plan.roles.private):
        parts.append(f"the notebook's {private} stayed unchanged (--private)")
    if stranded:
        call, name, _ = stranded[0]
        rest = len({each.call.lineno for each in stranded}) - 1
        others = f", like calls on {units.count(rest, 'other line')}" if rest else ""
        parts.append(
            f"`{plan.source.brief(call)}` on line {call.lineno} was not parallel because of "
            f"`{name}`{others}"
        )
    reporter.choose(quiet=False).hint(f"{'; '.join(parts + more)}.")
