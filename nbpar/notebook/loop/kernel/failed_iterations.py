"""This module keeps a loop's failed iterations, so that `%nbpar debug` can run one again."""

import ast
import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.comprehensions import RESULT
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.compile.programs import function_code
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.undo import States, Undo
from nbpar.notebook.source import Source
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.debugging.failed_items import DatasetReader, FailedItem, FailedItems
from nbpar.runtime.debugging.latest import Latest, as_it_is, remember
from nbpar.transfer.code.code_names import names_in
from .items import LoopItems
from .summary import listed


@dataclass
class _Body:
    """This runs a loop's body for one item, and then undoes what that did to the notebook."""

    source: Source
    loop: ast.For
    namespace: dict[str, Any]
    #: These are nbpar's own variables that the body reads.
    hidden: dict[str, Latest]
    changed: set[str]
    failures: FailedItems

    def saved(self, more_names: Set[str] = frozenset(), states: States | None = None) -> Undo:
        """Return what puts the variables that the loop changes back as they are now."""
        undo = Undo(self.namespace, self.changed | more_names, states)
        for name in sorted(self.changed & self.namespace.keys()):
            undo.save(name, self.namespace[name])
        return undo

    @contextlib.contextmanager
    def rerun(
        self, item: Latest, index: int, seeds: Mapping[str, int], at_start: Undo | None
    ) -> Iterator[Callable[[], Any]]:
        loop, namespace = self.loop, self.namespace
        bound, form = syntax.binds(loop.target, *loop.body), "for TARGET in __items:\n BODY"
        body = syntax.template(form, loop, TARGET=loop.target, BODY=loop.body)
        code = function_code(self.source, loop, "__items", bound, body)
        undo = self.saved(
            bound | self.hidden.keys(), at_start.present_states() if at_start else None
        )
        try:
            if at_start:
                at_start.restore()
            namespace.update({name: latest() for name, latest in self.hidden.items()})
            task = Task(Cell(code, None, list(names_in(code).reads), set(), {}), namespace)
            with self.failures.seeded(task, index, 0, seeds):
                yield lambda: types.FunctionType(code, namespace)([item()])
        finally:
            undo.restore()
            objects.forget_types()


class FailedIterations:
    """This belongs to one run of a loop. ``loop`` is the form of it that takes the run's items."""

    def __init__(self, plan: Plan, loop: ast.For, items: LoopItems, options: Options) -> None:
        self._plan, self._loop, self._items = plan, loop, items
        self._failures = FailedItems(options)
        self._seeds: Mapping[str, int] = {}
        #: This has an iteration's index, and the loop's variables as they were just before it.
        self._at_start: dict[int, Undo] = {}

    @functools.cached_property
    def _body(self) -> _Body:
        plan, namespace = self._plan, self._plan.namespace
        names = plan.hidden & syntax.reads(*self._loop.body) - syntax.binds(self._loop)
        hidden = {}
        for name in names & namespace.keys():
            value = namespace[name]
            hidden[name] = type(value) if name == RESULT else remember(value, namespace)
        changed = {
            *plan.analysis.carried,
            *plan.program.private,
            *plan.program.copied,
        } - plan.hidden
        return _Body(plan.source, self._loop, namespace, hidden, changed, self._failures)

    def follow_seeds(self, notebook_seeds: Mapping[str, int]) -> None:
        self._seeds = notebook_seeds

    def before_failing(self, index: int) -> None:
        """Note the state from which an iteration begins, whose log is known to end in an error."""
        self._at_start.clear()
        with self._failures.keeping() as has_room:
            if has_room:
                self._at_start[index] = self._body.saved()

    def add(self, index: int, is_fatal: bool) -> None:
        def make() -> FailedItem:
            items, item, seeds = self._items, as_it_is(self._items[index]), self._seeds
            if items.dataset is not None:
                item = DatasetReader(items.dataset, self._plan.namespace).keep(
                    operator.itemgetter(index)
                )
            at_start, changed = self._at_start.get(index), self._body.changed
            rerun = functools.partial(self._body.rerun, item, index, seeds, at_start)
            names = listed(at_start.lasting if at_start else changed & self._plan.namespace.keys())
            caution = (
                names
                and f"The state of {names} is as the loop left it, not as this iteration found it."
            )
            is_seeded = self._failures.is_seeded(seeds)
            return FailedItem(
                range(index, index + 1),
                items.name(index),
                rerun,
                is_fatal,
                is_seeded,
                caution=caution,
            )

        self._failures.add(make)
