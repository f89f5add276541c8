"""This module words the line that tells the user which part of a loop ran where."""

from collections.abc import Iterable

from nbpar import units
from nbpar.errors import warn
from nbpar.notebook.loop.analysis.normalize import RESULT
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.runtime.run import reporter


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def unset(names: list[str]) -> str:
    verb = "is" if len(names) == 1 else "are"
    return f"{listed(names)} could not be brought back and {verb} unset"


def warn_of_serial(line: int, problem: str, remedy: str, begun: int = 0, more: str = "") -> None:
    which = f"From iteration {begun} on, the loop" if begun else "The loop"
    text = f"{which} is not parallel, because of line {line}: {problem}. It runs in the notebook"
    warn(f"{text}{more}. {remedy}".strip())


def differences(caches: set[str], out_of_order: set[str], lost: list[str]) -> list[str]:
    """Describe what is not as a plain cell would have left it."""
    parts = [f"{listed(caches)} changed in the workers only"] if caches else []
    if out_of_order:
        parts.append(f"the workers appended to {listed(sorted(out_of_order)[:3])} out of order")
    return [*parts, unset(lost)] if lost else parts


def show(plan: Plan, count: int, workers: int, seconds: float, more: list[str]) -> None:
    """Show the summary. ``seconds`` is the kernel's share of the time, if that is worth telling."""
    parts = [f"{units.count(count, 'iteration')} ran in {units.count(workers, 'worker')}"]
    in_kernel, serial_calls = plan.split.in_kernel, plan.split.serial_calls
    if in_kernel and RESULT not in plan.hidden:
        lines = {at for node in in_kernel for at in range(node.lineno, (node.end_lineno or 0) + 1)}
        carried = listed(plan.carried_in(*in_kernel))
        took = f", which took {units.duration(seconds)}" if seconds else ""
        which, names = units.numbered("line", lines), carried and f" ({carried})"
        parts.append(f"{which} took effect in order in the notebook{names}{took}")
    if in_kernel and not plan.split.in_workers:
        parts.append("that left nothing for the workers, so it was not parallel")
    if private := listed(plan.analysis.private):
        parts.append(f"the notebook's {private} stayed unchanged (--private)")
    if serial_calls:
        call, name, _ = serial_calls[0]
        rest = len({each.call.lineno for each in serial_calls}) - 1
        others = f", like calls on {units.count(rest, 'other line')}" if rest else ""
        which = f"`{plan.source.brief(call)}` on line {call.lineno}"
        parts.append(f"{which} was not parallel because of `{name}`{others}")
    reporter.choose(quiet=False).conclude(f"{'; '.join(parts + more)}.")
