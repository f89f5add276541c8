"""This module words the lines that tell the user which part of a loop ran where."""

from collections.abc import Iterable
from typing import NamedTuple

from nbpar import units
from nbpar.errors import warn
from nbpar.notebook.loop.analysis.comprehensions import RESULT
from nbpar.notebook.loop.analysis.sites import Site
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.messages import with_users_names
from nbpar.notebook.loop.tracking.files import FileRegister
from nbpar.runtime.run import reporter
from .refusals import dependent_calls
from .request import LoopRequest


class Outcome(NamedTuple):
    """This is how a split loop went."""

    #: This is set if the loop reached its end, so that its `else` is due.
    completed: bool
    #: The workers ran this many iterations, and this many came from a run that had stopped.
    ran: int = 0
    workers: int = 0
    reused: int = 0
    details: tuple[str, ...] = ()
    restarted: bool = False


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def unset(names: list[str]) -> str:
    verb = "is" if len(names) == 1 else "are"
    return f"{listed(names)} could not be brought back and {verb} unset"


def warn_of_serial(which: str, line: int, reason: CannotSplit, remedy: str, repeats: bool) -> None:
    more = ", which repeats what the workers had begun" if repeats else ""
    text = f"{which} is not parallel, because of line {line}: {reason.problem}"
    warn(with_users_names(f"{text}. It runs in the notebook{more}. {remedy}".strip()))


def differences(caches: set[str], files: FileRegister, lost: list[str]) -> list[str]:
    """Describe what is not as a plain cell would have left it."""
    parts = [f"{listed(caches)} changed in the workers only"] if caches else []
    if files.out_of_order:
        parts.append(
            f"the workers appended to {listed(sorted(files.out_of_order)[:3])} out of order"
        )
    if files.caches:
        shared = listed(sorted(files.caches)[:3])
        parts.append(f"the workers shared {shared} out of turn, which the name marks as a cache")
    return [*parts, unset(lost)] if lost else parts


def division(plan: Plan, seconds: float, repeated: int) -> list[str]:
    """Describe what ran where. ``seconds`` is the kernel's time, if that is worth telling."""
    parts, in_kernel, serial_calls = [], plan.split.in_kernel, plan.split.serial_calls
    if in_kernel and RESULT not in plan.hidden:
        lines = {at for node in in_kernel for at in range(node.lineno, (node.end_lineno or 0) + 1)}
        carried = listed(plan.carried_in(*in_kernel))
        took = f", which took {units.duration(seconds)}" if seconds else ""
        which, names = units.numbered("line", lines), carried and f" ({carried})"
        parts.append(f"the notebook finished {which}{names} itself, in the loop's order{took}")
    if in_kernel and not plan.split.in_workers:
        parts.append("that left nothing for the workers, so it was not parallel")
    if private := listed(plan.analysis.private):
        parts.append(f"the notebook's {private} stayed unchanged (--private)")
    if repeated:
        twice = f"{units.count(repeated, 'iteration')} ran twice"
        parts.append(
            f"{twice}, to bring a worker's copy of {listed(plan.program.copied)} up to date"
        )
    if serial_calls:
        call, name, _ = (dependent_calls(plan) or serial_calls)[0]
        rest = len({each.call.lineno for each in serial_calls}) - 1
        others = f", like calls on {units.count(rest, 'other line')}" if rest else ""
        which = f"`{plan.source.brief(call)}` on line {call.lineno}"
        effect = plan.programs.ownership.effect_behind(name)
        cause = f"it {effect}" if effect else f"of `{name}`"
        if plan.is_from_inlining(call):
            which = f"part of {which}"
        parts.append(f"{which} was not parallel because {cause}{others}")
    return parts


class Summaries:
    """This shows a line for each of a cell's loops. Those that run many times get one at the end."""

    def __init__(self, request: LoopRequest, numbered: bool) -> None:
        self._is_quiet, self._numbered = request.options.quiet, numbered
        self._waiting: dict[Site, Outcome] = {}
        self._hints: set[str] = set()

    def hint_once(self, text: str) -> None:
        if text not in self._hints:
            self._hints.add(text)
            reporter.choose(quiet=self._is_quiet).hint(text)

    def add(self, site: Site, outcome: Outcome) -> None:
        if not site.is_repeated:
            self._show(site, outcome)
            return
        reporter.choose(quiet=self._is_quiet).withdraw()
        old = self._waiting.get(site, Outcome(True))
        self._waiting[site] = outcome._replace(
            ran=old.ran + outcome.ran,
            workers=max(old.workers, outcome.workers),
            details=tuple(dict.fromkeys(old.details + outcome.details))[:6],
            restarted=old.restarted or outcome.restarted,
        )

    def finish(self) -> None:
        for site, outcome in self._waiting.items():
            self._show(site, outcome)

    def _show(self, site: Site, outcome: Outcome) -> None:
        if self._is_quiet or not (outcome.ran or outcome.reused):
            return
        ran = units.count(outcome.ran, "iteration"), units.count(outcome.workers, "worker")
        parts = ["{} ran in {}".format(*ran)] * bool(outcome.ran)
        if outcome.reused:
            parts.append(f"reused {units.count(outcome.reused, 'iteration')} of the stopped run")
        parts += outcome.details
        if outcome.restarted:
            parts.append("the first iterations were started again, to divide the lines better")
        if site.with_lines:
            parts.append(f"the workers did not enter the `with` on line {site.with_lines[-1]}")
        where = f"line {site.node.lineno}: " if self._numbered or site.outer else ""
        reporter.choose(quiet=False).conclude(with_users_names(f"{where}{'; '.join(parts)}."))
