"""The one line that says what ran where."""

from __future__ import annotations

from collections.abc import Iterable

from ... import units
from .plan import Plan


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def unset(names: list[str]) -> str:
    return (
        f"{_names(names)} could not be brought back and {'is' if len(names) == 1 else 'are'} unset"
    )


def line(
    plan: Plan, count: int, workers: int, seconds: float | None, lost: list[str], caches: set[str]
) -> str:
    """``seconds`` is the notebook's share of the time, if that is worth telling."""
    split, source = plan.split, plan.source
    parts = [f"{units.count(count, 'iteration')} ran in {units.count(workers, 'worker')}"]
    lines = {at for node in split.kept for at in range(node.lineno, (node.end_lineno or 0) + 1)}
    if split.kept and not plan.hidden:
        carried = _names(plan.carried_in(split.kept))
        took = "" if seconds is None else f", which took {units.duration(seconds)}"
        parts.append(
            f"{units.numbered('line', lines)} took effect in order in the notebook"
            f"{carried and f' ({carried})'}{took}"
        )
    if split.stranded:
        call, name, _ = split.stranded[0]
        more = len({stranded.call.lineno for stranded in split.stranded}) - 1
        others = f", like calls on {units.count(more, 'other line')}" if more else ""
        parts.append(
            f"`{source.brief(call)}` on line {call.lineno} was not parallel because of `{name}`{others}"
        )
    if caches:
        parts.append(f"{_names(caches)} changed in the workers only")
    if lost:
        parts.append(unset(lost))
    return f"{'; '.join(parts)}."
