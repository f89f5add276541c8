"""This module decides whether a loop's items can be drawn before the earlier iterations have run.

A serial loop draws each item after the previous iteration, so the body can affect its own items,
and a generator can affect the body. What the names show of that is refused at once. For the rest,
a second iterator confirms each item in its turn, and a snapshot catches a generator's side effects.
"""

from collections.abc import Iterator
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.iterables import evaluate_again, is_in_memory, is_repeatable
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.tracking import early_reads, objects
from nbpar.notebook.loop.tracking.snapshot import Snapshot, rebound
from nbpar.notebook.loop.tracking.values import Reachable

_LIST_THEM = "If the items do not depend on the loop, put them in a list before it."


class Lookahead:
    """This checks a loop's iterable, and raises `CannotSplit` if it cannot be drawn from early."""

    def __init__(self, plan: Plan, value: Any, *, simple: bool) -> None:
        self._plan, self._value, analysis = plan, value, plan.analysis
        reachable = Reachable(None if simple else value, plan.namespace)
        self._objects = [value] if simple and type(value) is list else reachable.objects
        #: Drawing an item may use these globals, and may set these.
        self.names = analysis.expand(reachable.reads | reachable.sets)
        self._sets = reachable.sets | analysis.set_by(self.names)
        self.in_memory = is_in_memory(value)
        self._snapshot, self._bindings = Snapshot(), dict[str, Any]()
        self._check_names()
        #: The loop may change its own iterable through these names.
        self.written = self._find_written()
        #: The workers' items are drawn from this.
        self.items = self._copy_items() if self.written else value

    def _refusal(self, problem: str, remedy: str = _LIST_THEM) -> Exception:
        return CannotSplit(problem, remedy, self._plan.loop.lineno, refuse=True)

    def _check_names(self) -> None:
        plan, analysis = self._plan, self._plan.analysis
        if not self.in_memory:
            if names := self.names & {*analysis.bound, *analysis.mutated, *plan.program.copied}:
                raise self._refusal(f"its items depend on `{min(names)}`, which the loop changes")
            if names := self._sets & analysis.used:
                raise self._refusal(f"drawing an item sets `{min(names)}`, which the loop reads")
        for name in sorted(syntax.reads(plan.loop.iter)) if plan.outline.breaks else ():
            held = plan.namespace.get(name)
            if isinstance(held, Iterator) and any(obj is held for obj in self._objects):
                raise self._refusal(
                    f"items would be taken from `{name}` beyond the `break`, and be lost to it",
                    "Make the iterator in the `for` line itself, or use a list.",
                )

    def _find_written(self) -> list[str]:
        plan, analysis = self._plan, self._plan.analysis
        written = [name for name, each in analysis.mutated.items() if each.overlaps(self._objects)]
        if written or not self.in_memory:
            return written
        # A function that runs in the kernel may write to whatever it can reach.
        reached = analysis.expand(syntax.reads(*(each.call for each in plan.split.serial_calls)))
        held = {id(obj) for obj in self._objects if objects.is_data(obj)}
        return [n for n in sorted(reached - analysis.bound) if id(plan.namespace.get(n)) in held]

    def _copy_items(self) -> list[Any]:
        """Return the items as they are before the loop, without using up the iterable."""
        plan, value = self._plan, self._value
        if isinstance(value, Iterator) and is_repeatable(plan.loop.iter, plan.namespace):
            items = list(evaluate_again(plan.source, plan.loop.iter, plan.namespace))
        elif self.in_memory and not isinstance(value, Iterator):
            items = list(value)
        else:
            raise self._refusal(f"its items come from `{self.written[0]}`, which the loop changes")
        for name in plan.split.written_early.intersection(self.written):
            parts = filter(early_reads.can_go_stale, objects.walk(items, stop=objects.is_sealed))
            if plan.analysis.mutated[name].overlaps(list(parts)):
                problem = f"the item is part of `{name}`, and is used again after the loop writes to `{name}`"
                raise self._refusal(problem, f"Write to `{name}` at the end of the body.")
        return items

    def reached(self) -> list[Any]:
        """Return the objects that the iterable holds, or that drawing an item may use."""
        return self._objects + self._plan.analysis.objects_of(self.names)

    def watch_side_effects(self, sent: tuple[str, ...]) -> None:
        """Snapshot what a generator could change that workers read, or a `break` should spare."""
        analysis, namespace = self._plan.analysis, self._plan.namespace
        within = set(map(id, self.reached()))
        for name in sent:
            for obj in analysis.reachable(name).objects:
                if id(obj) in within and objects.is_data(obj) and name not in analysis.private:
                    self._snapshot.add(name, obj)
        if self._plan.outline.breaks:
            for name in self.names & namespace.keys():
                self._snapshot.add(name, namespace[name])
            self._bindings = {name: namespace.get(name) for name in self._sets}

    def check_side_effects(self) -> None:
        names = [change.label for change in self._snapshot.changes(caches=True)]
        if names := names + rebound(self._bindings, self._plan.namespace):
            problem = f"drawing an item changes `{names[0]}`, and items are drawn ahead of the loop"
            raise Conflict(problem, "Put the items in a list before the loop, or drop --loop.")
