"""This module splits one loop, and tries again in another way while that has had no effect.

The syntax does not show what a call changes or whether it draws, but the first iterations do. So a
try that fails adds to the `Observations`, from which the next plan is made. An object that the workers
change is first taken for the iteration's own element, then copied to each worker, and in the end
kept in the kernel with the statements that use it.
"""

import ast
from dataclasses import dataclass, replace
from typing import Any

from nbpar.errors import TransferError
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.outline import outline_of
from nbpar.notebook.loop.analysis.rewriter import LoopRewriter
from nbpar.notebook.loop.compile.plan import Observations, Plan
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.tracking import objects
from nbpar.runtime.run import reporter
from . import refusals
from .loop_record import LoopRecord
from .loop_runner import LoopRunner
from .request import LoopRequest
from .summary import Outcome

_MOST_TRIES = 10


@dataclass
class NotSplit(Exception):
    """A loop was not split and has had no effect. With no ``reason``, it had no work for workers."""

    reason: CannotSplit | None
    items: Any
    has_begun: bool


@dataclass
class Attempts:
    """This is one loop with the value of its iterable. The user is not told of ``hidden`` names."""

    request: LoopRequest
    loop: ast.For
    items: Any
    hidden: frozenset[str]
    record: LoopRecord | None
    #: Without this, a loop that has no work for the workers is left to run as it is.
    is_only: bool
    #: This is what an earlier run of the same loop has shown. `run` adds to it.
    observed: Observations

    def run(self) -> Outcome:
        """Run the loop, or raise `NotSplit`."""
        observed = self.record.observed if self.record else self.observed
        seen: CannotSplit | None = None
        self._runs = 0
        for _ in range(_MOST_TRIES):
            self._plan: Plan | None = None
            try:
                outcome, self.observed = self._try(observed), observed
                return outcome
            except CannotSplit as caught:
                found = caught.with_traceback(None)
            if found.is_final:
                raise NotSplit(found, self.items, has_begun=True)
            # What the workers were seen to do explains more than what followed from it.
            seen = seen or (found if found.teaches else None)
            if not self._plan or (before := observed) == (observed := _learn(self._plan, found)):
                break
            if observed.not_inlined != before.not_inlined:
                seen = None  # It may have been among lines that the workers no longer run.
        raise NotSplit(seen or found, self.items, self._runs > 0)

    def _try(self, observed: Observations) -> Outcome:
        request, namespace = self.request, self.request.namespace
        rewriter = LoopRewriter(request.source, self.loop, self.items, namespace)
        try:
            rewriter.name_shapes()
            rewriter.flatten(self.record.workers if self.record else request.options.worker_count)
            rewriter.take_own_elements(observed.changed, observed.not_copied)
            rewriter.index_parts(observed.not_copied)
            rewriter.inline(observed.inlined)
            rewriter.store_late()
            self.items = rewriter.iterable(rewritten=False)
            namespace.update(rewriter.lookups)
            return self._run(self._planned(rewriter, observed), rewriter)
        finally:
            for name in (*rewriter.added, *rewriter.lookups):
                namespace.pop(name, None)
            objects.forget_types()

    def _planned(self, rewriter: LoopRewriter, observed: Observations) -> Plan:
        request, loop = self.request, rewriter.loop
        outline = outline_of(request.source, loop, rewritten=bool(self.hidden) or loop != self.loop)
        refusals.check_readable(outline)
        hidden = self.hidden.union(rewriter.added, rewriter.lookups)
        plan = Plan(request.source, outline, request.namespace, request.private, hidden, observed)
        self._plan = plan
        carried = plan.analysis.carried.keys() - plan.programs.symbols.kernel_only
        if models := carried & rewriter.lookups.keys():
            raise CannotSplit("its items share a model", collecting=frozenset(models))
        if plan.to_inline:
            raise CannotSplit("a function both computes and draws")
        if observed.inlined:
            _check_inlining(plan)
        if not self.is_only and not plan.split.has_work and not refusals.dependent_calls(plan):
            raise NotSplit(None, self.items, self._runs > 0)
        refusals.check(plan)
        return plan

    def _run(self, plan: Plan, rewriter: LoopRewriter) -> Outcome:
        debugged = plan.loop if rewriter.has_new_items else self.loop
        try:
            items = rewriter.iterable(rewritten=True)
            runner = LoopRunner(plan, items, self.request, self.record, debugged)
        except CannotSplit:
            self.items = rewriter.iterable(rewritten=False)
            raise
        self._runs += 1
        try:
            return runner.execute()._replace(restarted=self._runs > 1)
        except (CannotSplit, TransferError) as error:
            if runner.replay.begun or not (isinstance(error, CannotSplit) or plan.program.copies):
                raise
            if runner.driver.run.done:
                reporter.choose(quiet=self.request.options.quiet).withdraw()
            else:
                self._runs -= 1
            is_new = rewriter.has_new_items
            self.items = rewriter.iterable(rewritten=False) if is_new else runner.items.again()
            if isinstance(error, CannotSplit):
                raise runner.located(error) from None
            raise CannotSplit(str(error).partition("\n")[0]) from None


def _check_inlining(plan: Plan) -> None:
    """Raise `CannotSplit` if the functions whose lines stand in the loop had better run whole."""
    is_held_up = any(plan.is_from_inlining(each.call) for each in refusals.dependent_calls(plan))
    if is_held_up or not plan.split.has_calls:
        raise CannotSplit("a function's lines gain nothing")
    tries = {n.lineno for n in syntax.walk(*plan.programs.kernel_body) if isinstance(n, ast.Try)}
    if tries & plan.lines_calling(plan.observed.inlined):
        raise CannotSplit("a function would handle the errors of both its work and its drawing")


def _learn(plan: Plan, found: CannotSplit) -> Observations:
    """Return the observations after a try that failed. They are the same if nothing else can help."""
    old, copies, choices = plan.observed, plan.program.copies, plan.programs.symbols.choices
    changed = found.changed & (plan.namespace.keys() | plan.hidden)
    not_copied = old.not_copied | found.collecting | (changed & old.changed)
    new = replace(old, changed=old.changed | changed, not_copied=not_copied)
    if helpers := plan.to_inline:
        from_modules = {text for text, each in helpers.items() if each.from_module is not None}
        return replace(
            new, inlined=old.inlined | {*helpers}, from_modules=old.from_modules | from_modules
        )
    draws_elsewhere = found.drawing - old.drawing - plan.lines_calling(old.inlined)
    if old.inlined and new == old and not (found.stale_copies or draws_elsewhere):
        # A line now stands for several, so it says too little. The modules' functions go first.
        failed = old.from_modules or old.inlined
        left, not_inlined = old.inlined - failed, old.not_inlined | failed
        return replace(old, inlined=left, from_modules=frozenset(), not_inlined=not_inlined)
    new = replace(new, drawing=old.drawing | found.drawing)
    if new != old or not copies:
        return new
    if found.stale_copies and not old.must_repeat and (copies.removes_fits or not copies.repeats):
        return replace(old, must_repeat=True)
    return replace(old, not_copied=not_copied | choices.copied | choices.asked)
