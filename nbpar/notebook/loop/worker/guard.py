"""A worker's checks that its iterations have left the notebook's objects as they were."""

from __future__ import annotations

import os
import sys
import time
from types import FunctionType
from typing import Any

from nbpar.notebook.loop.iteration_log import CannotSplit
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import DATASET, ObjectPaths
from nbpar.notebook.loop.tracking.snapshot import Change, Snapshot, names_a_cache, same
from nbpar.transfer import mutations
from nbpar.transfer.code.code_names import users_file
from nbpar.transfer.payload import MappedSegment
from nbpar.transfer.receiver import Receiver

#: Looks during an iteration may take these seconds, and then this share of a worker's time.
_CREDIT, _SHARE = 0.05, 0.2
_MISSING = object()


class WriteGuard:
    def __init__(self, receiver: Receiver, program: WorkerProgram, dataset: Any) -> None:
        private = self._private = program.private
        self._receiver, self._own = receiver, program.own | private
        namespace = receiver.namespace
        self.shared, self.scratch = ObjectPaths(), ObjectPaths()
        for name in sorted(private & namespace.keys()):
            self.scratch.add(name, namespace[name])
        self._snapshot = Snapshot(self.scratch, receiver.mapped)
        self._globals: dict[str, Any] = {}
        self._bindings, self._folder = 0, os.getcwd()
        self._caches: set[str] = set()
        #: What the quickest `check` has taken.
        self.seconds = 0.0
        self._began, self._glanced = time.perf_counter(), 0.0
        self.adopt(first=True)
        self._modules = Snapshot(self._snapshot.seen, receiver.mapped)
        self._module_globals: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._watch_modules()
        self.shared.add(DATASET, dataset)
        self._snapshot.add("dataset", dataset, code=True)
        self._common = Snapshot(self.scratch, receiver.mapped)
        self._common_names = [name for name in program.common if name in namespace]
        for name in self._common_names:
            self._common.add(name, namespace[name], code=True)
        self._common_data = [
            mapped
            for mapped in receiver.mapped
            if any(label in program.common for label, _, _ in mapped.regions)
        ]

    @property
    def caches(self) -> set[str]:
        return self._caches | self._snapshot.caches

    def _watch_modules(self) -> None:
        """State in the user's own modules stays in the workers. That is told, but is no obstacle."""
        values = self._receiver.namespace.values()
        homes: list[Any] = [
            sys.modules.get(v.__module__) for v in values if isinstance(v, (type, FunctionType))
        ]
        for module in {id(m): m for m in (*values, *homes) if users_file(m)}.values():
            scope = {name: value for name, value in vars(module).items() if name[:2] != "__"}
            self._module_globals.append((module.__name__, vars(module), scope))
            for name, value in scope.items():
                self._modules.add(f"{module.__name__}.{name}", value)

    def _note_module_changes(self) -> None:
        self._caches.update(change.label for change in self._modules.changes())
        for module, now, before in self._module_globals:
            self._caches.update(
                f"{module}.{n}" for n, v in before.items() if not same(v, now.get(n))
            )

    def adopt(self, *, first: bool = False) -> None:
        """Take on what has arrived. An item can bring globals for its own code."""
        receiver = self._receiver
        if not first and len(receiver.watched) == self._bindings:
            return
        for name, value in list(receiver.namespace.items()):
            if name not in self._globals and name not in self._own and name[:2] != "__":
                self._globals[name] = value
                self._snapshot.add(name, value, code=True)
                if first:
                    self.shared.add(name, value)
        for label, value, home, _ in receiver.watched[self._bindings :]:
            if home is not receiver.namespace and home is not None:
                self._snapshot.add(label, value, code=True)
        self._bindings = len(receiver.watched)

    def check(self) -> None:
        """Raises `CannotSplit` if anything is not as it arrived."""
        began = time.perf_counter()
        check_figures()
        if os.getcwd() != self._folder:
            raise CannotSplit("os", "it changes the working folder", "Use whole paths instead.")
        self._note_module_changes()
        self._judge(self._rebound() + self._snapshot.changes(caches=True), self._receiver.mapped)
        took = time.perf_counter() - began
        self.seconds = min(self.seconds or took, took)

    def quick_check(self, *, everything: bool) -> None:
        """At a statement of the notebook's, which would not see a change that is undone later.

        That matters for what the statement reads, and for ``everything`` if it may `break`.
        """
        if not everything and not self._common_names:
            return
        began = time.perf_counter()
        spare = self._glanced < _CREDIT + _SHARE * (began - self._began)
        if everything and spare:
            self.check()
        elif spare or self._common.is_small:
            now = self._receiver.namespace.get
            found = [
                Change(name, None, False)
                for name in self._common_names
                if not same(self._globals[name], now(name, _MISSING)) and not names_a_cache(name)
            ]
            self._judge(found + self._common.changes(caches=True), self._common_data)
        self._glanced += time.perf_counter() - began

    def _judge(self, found: list[Change], mapped: list[MappedSegment]) -> None:
        written = filter(self._is_public, mutations.written(mapped))
        if found := found + [Change(label, None, False) for label in written]:
            raise changed(min(found, key=lambda change: (change.grew, change.label)))

    def _is_public(self, label: str) -> bool:
        """MappedSegment data bears the label of the first variable that was seen to hold it."""
        if label in self._private:
            return False
        value = self._globals.get(label)
        if not self.scratch or value is None:
            return True
        inside = objects.walk([value], stop=lambda obj: id(obj) in self.scratch)
        return any(
            objects.nature(type(obj)) == objects.OPAQUE and id(obj) not in self.scratch
            for obj in inside
        )

    def _rebound(self) -> list[Change]:
        receiver, found = self._receiver, []
        for name in (receiver.namespace.keys() | self._globals.keys()) - self._own:
            old, new = self._globals.get(name, _MISSING), receiver.namespace.get(name, _MISSING)
            if name[:2] != "__" and not same(old, new):
                if old is None and names_a_cache(name):
                    self._caches.add(name)
                else:
                    found.append(Change(name, None, old is None))
        for label, value, home, name in receiver.watched:
            on_module = home is not None and not isinstance(home, dict)
            if on_module and not same(value, vars(home).get(name, _MISSING)):
                found.append(Change(label, None, value is None))
        return found


def changed(change: Change) -> CannotSplit:
    name = change.label.partition(".")[0]
    problem = f"it changes `{change.label}` out of sight, through a function, a method or an alias"
    if change.grew:
        return CannotSplit(name, problem, f"If that is only a cache, add --private {name}.")
    if change.label.endswith(".training"):
        problem = f"it switches `{name}` between training and evaluation"
        return CannotSplit(
            name, problem, f"Call {name}.eval() or {name}.train() before the loop.", True
        )
    if (
        objects.is_a(change.obj, "torch", "Tensor")
        and change.obj.is_leaf
        and change.obj.grad is not None
    ):
        remedy = (
            f"If only the input's gradient is wanted, add --private {name}. "
            "To train a model, use %%nbpar --ddp."
        )
        return CannotSplit(name, f"backward() leaves gradients in `{name}`", remedy, True)
    remedy = (
        "Return the value and store it in the loop's own body; "
        f"or, if `{name}` is scratch that each iteration resets, add --private {name}."
    )
    return CannotSplit(name, problem, remedy, True)


def check_figures() -> None:
    """A figure that outlives its iteration would have been drawn on by the next one."""
    helpers = sys.modules.get("matplotlib._pylab_helpers")
    if helpers and helpers.Gcf.figs:
        helpers.Gcf.destroy_all()
        problem = "it draws on a figure of `plt` out of sight"
        remedy = "Call `plt` in the loop's own body, or close the figure in the function."
        raise CannotSplit("plt", problem, remedy)
