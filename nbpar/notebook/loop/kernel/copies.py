"""This module keeps the notebook's objects in step with the workers' copies of them.

`worker.copies` describes the mechanism.
"""

from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import ChunkResult
from nbpar.notebook.loop.tracking import estimators, object_state, objects
from nbpar.notebook.loop.tracking.copied_objects import paths_in_copies
from nbpar.notebook.loop.tracking.object_state import Patch


class KernelCopies:
    """This has the notebook's objects as they were arranged when the workers got their copies."""

    def __init__(self, plan: Plan) -> None:
        copies, self._names = plan.program.copies, plan.program.copied
        self._removes_fits = bool(copies and copies.removes_fits)
        self.paths = paths_in_copies(plan.namespace, self._names, without_fits=self._removes_fits)
        self.by_path = {self.paths.path_to(obj): obj for obj in self.paths.objects()}
        self._expected: bytes | None = None
        #: This many iterations were run a second time, to predict a copy.
        self.repeated = 0

    def _stale(self, problem: str) -> CannotSplit:
        shown = " or ".join(f"`{name}`" for name in self._names)
        return CannotSplit(problem.format(shown), name=self._names[0], stale_copies=True)

    def check_items(self, held: Iterable[Any]) -> None:
        """Raise `CannotSplit` if the items hold a copied object, which would be in a worker twice."""
        if self.paths and any(id(obj) in self.paths and objects.is_data(obj) for obj in held):
            raise CannotSplit("it changes what it iterates over", name=self._names[0])

    def confirm(self, result: ChunkResult) -> CannotSplit | None:
        """Return the problem, unless a chunk began in the state that the one before it left."""
        if self._names:
            states = result.copy_states
            if not states or states.start != (self._expected or states.initial):
                return self._stale("it uses what earlier iterations have left in {}")
            self._expected = states.end
            self.repeated += states.repeated
        return None

    def check_patch(self, patch: Patch) -> None:
        """Raise `CannotSplit` if a new fit might have kept, or removed, part of the old one."""
        if self._removes_fits and id(target := patch[0]) in self.paths:
            new = set(estimators.fitted_names(target, patch[2]))
            if new and not new.issuperset(estimators.fitted_names(target)):
                raise self._stale("a fit of {} does not replace all of the one before")

    def apply(self, patch: Patch) -> None:
        """Apply a patch. An estimator that was changed but not fitted keeps its earlier fit."""
        target, members, named, values = patch
        if self._removes_fits and id(target) in self.paths:
            named = {name: vars(target)[name] for name in estimators.fitted_names(target)} | named
        object_state.apply((target, members, named, values))
