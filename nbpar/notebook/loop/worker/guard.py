"""A worker checks here that its iterations have left the notebook's objects as they were.

The split assumes that the workers' program changes nothing that outlives an iteration, but any call
might. So the worker takes a snapshot of all that it receives, and compares it after each chunk. A
change that the same chunk reverts would pass, so quick checks also run where one would matter.
"""

import os
import sys
import time
from types import FunctionType
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import DATASET, ObjectPaths
from nbpar.notebook.loop.tracking.snapshot import MISSING, Change, Snapshot, is_cache, rebound, same
from nbpar.transfer import mutations
from nbpar.transfer.code.code_names import users_file
from nbpar.transfer.payload import MappedSegment
from nbpar.transfer.receiver import Receiver

#: Quick checks may take this many seconds, and then this share of a worker's time.
_FREE_SECONDS, _TIME_SHARE = 0.05, 0.2
_MOST_PROBES = 30


class WriteGuard:
    """This raises `CannotSplit` if a worker has changed anything that the kernel sent it."""

    def __init__(
        self, receiver: Receiver, program: WorkerProgram, dataset: Any, copied: ObjectPaths
    ) -> None:
        self._began, self._quick_seconds = time.perf_counter(), 0.0
        self._receiver, self._program, namespace = receiver, program, receiver.namespace
        self._may_change = program.bound | program.private
        #: The kernel has the `shared` objects too, and the `private` ones are free to change.
        self.shared, self.private = ObjectPaths(), ObjectPaths()
        for name in sorted(program.private & namespace.keys()):
            self.private.add(name, namespace[name])
        self.copied, self._free = copied, ObjectPaths.of_all([self.private, copied])
        self._snapshot = Snapshot(self._free, receiver.mapped)
        self._globals: dict[str, Any] = {}
        self._bindings, self._folder, self._caches = 0, os.getcwd(), set[str]()
        #: This is how long the fastest `check` has taken.
        self.seconds = 0.0
        self.add_arrivals(first=True)
        for obj in copied.objects():  # Their classes and functions are not part of the copies.
            for part in objects.held(obj):
                if objects.nature(type(part)) == objects.CODE:
                    self._snapshot.add(getattr(part, "__name__", "a function"), part, code=True)
        self._modules = Snapshot(self._snapshot.seen, receiver.mapped)
        self._module_globals: list[tuple[str, dict[str, Any], dict[str, Any]]] = []
        self._add_modules()
        self._plot_settings = _plot_settings()
        self.shared.add(DATASET, dataset)
        self._snapshot.add("dataset", dataset, code=True)
        #: A quick check covers only these, which both programs read.
        self._both = Snapshot(self._free, receiver.mapped)
        self._both_names = [name for name in program.read_by_both if name in self._globals]
        for name in self._both_names:
            self._both.add(name, namespace[name], code=True)
        both = set(program.read_by_both)
        self._both_mapped = [m for m in receiver.mapped if any(r[0] in both for r in m.regions)]
        #: These give the line that changed each name, and how many more probes there is time for.
        self._lines: dict[str, int] = {}
        self._probes = min(_MOST_PROBES, int(_FREE_SECONDS / (time.perf_counter() - self._began)))

    @property
    def caches(self) -> set[str]:
        """Return the labels of what has changed harmlessly, and only in this worker."""
        return self._caches | self._snapshot.caches

    def _add_modules(self) -> None:
        """Add the user's own modules. A change to one is reported, but does not stop the split."""
        values = self._receiver.namespace.values()
        definitions = (value for value in values if isinstance(value, (type, FunctionType)))
        homes: list[Any] = [sys.modules.get(value.__module__) for value in definitions]
        for module in {id(m): m for m in (*values, *homes) if users_file(m)}.values():
            scope = {name: value for name, value in vars(module).items() if name[:2] != "__"}
            self._module_globals.append((module.__name__, vars(module), scope))
            for name, value in scope.items():
                self._modules.add(f"{module.__name__}.{name}", value)

    def add_arrivals(self, *, first: bool = False) -> None:
        """Add what has arrived since the last call. An item can bring globals for its own code."""
        receiver = self._receiver
        if not first and len(receiver.watched) == self._bindings:
            return
        for name, value in list(receiver.namespace.items()):
            if name not in self._globals and name not in self._may_change and name[:2] != "__":
                self._globals[name] = value
                self._snapshot.add(name, value, code=True)
                if first:
                    self.shared.add(name, value, skip=self.copied)
        for label, value, home, _ in receiver.watched[self._bindings :]:
            if home is not receiver.namespace and home is not None:
                self._snapshot.add(label, value, code=True)
        self._bindings = len(receiver.watched)

    def check(self) -> None:
        """Raise `CannotSplit` if anything is not as it arrived."""
        began = time.perf_counter()
        self.check_figures()
        if os.getcwd() != self._folder:
            raise CannotSplit(
                "it changes the working folder", "Use whole paths instead.", name="os"
            )
        self._caches.update(change.label for change in self._modules.changes())
        for module, now, before in self._module_globals:
            self._caches.update(f"{module}.{name}" for name in rebound(before, now))
        if self._plot_settings and self._plot_settings != _plot_settings():
            self._caches.add("matplotlib.rcParams")
        self._raise_for(
            self._rebound() + self._snapshot.changes(caches=True), self._receiver.mapped
        )
        took = time.perf_counter() - began
        self.seconds = min(self.seconds or took, took)

    def check_figures(self) -> None:
        """Raise `CannotSplit` if a figure outlives its iteration, as the next would draw on it."""
        if (plt := sys.modules.get("matplotlib.pyplot")) and plt.get_fignums():
            codes = self._program.code, self._program.probing_code
            calls = getattr(plt.get_current_fig_manager(), "opened_by", ())
            lines = frozenset(line for code, line in calls if code in codes)
            plt.close("all")
            problem = "it draws on a figure of `plt` out of sight"
            remedy = "Call `plt` in the loop's own body, or close the figure in the function."
            raise CannotSplit(problem, remedy, min(lines, default=0), "plt", drawing=lines)

    def probe(self, line: int) -> None:
        """If time allows, note what has changed by the end of a line. It may yet be changed back."""
        if self._probes > 0:
            self._probes -= 1
            names = map(_name_of, self._rebound() + self._snapshot.changes())
            self._lines = {name: self._lines.get(name, line) for name in names}

    def quick_check(self, *, everything: bool) -> None:
        """If time allows, check what the kernel reads, or ``everything`` at a `break`."""
        if not everything and not self._both_names:
            return
        began = time.perf_counter()
        has_time = self._quick_seconds < _FREE_SECONDS + _TIME_SHARE * (began - self._began)
        if everything and has_time:
            self.check()
        elif has_time or self._both.is_small:
            old, new = self._globals, self._receiver.namespace
            names = (n for n in self._both_names if not same(old[n], new.get(n, MISSING)))
            found = [Change(name) for name in names if not is_cache(name)]
            self._raise_for(found + self._both.changes(caches=True), self._both_mapped)
        self._quick_seconds += time.perf_counter() - began

    def _raise_for(self, found: list[Change], mapped: list[MappedSegment]) -> None:
        found += map(Change, filter(self._is_shared_data, mutations.written_labels(mapped)))
        if found:
            raise explain_changes(found, self._lines)

    def _is_shared_data(self, label: str) -> bool:
        """Return whether mapped data must stay as it is. Its label names only its first holder."""
        if label in self._program.private:
            return False
        value = self._globals.get(label)
        if not self._free or value is None:
            return label not in self._program.copied
        inside = objects.walk([value], stop=lambda obj: id(obj) in self._free)
        shared = (obj for obj in inside if id(obj) not in self._free)
        return any(objects.nature(type(obj)) == objects.OPAQUE for obj in shared)

    def _rebound(self) -> list[Change]:
        receiver, found = self._receiver, []
        for name in (receiver.namespace.keys() | self._globals.keys()) - self._may_change:
            old, new = self._globals.get(name, MISSING), receiver.namespace.get(name, MISSING)
            if name[:2] != "__" and not same(old, new):
                if old is None and is_cache(name):
                    self._caches.add(name)
                else:
                    found.append(Change(name, grew=old is None))
        for label, value, home, name in receiver.watched:
            on_module = home is not None and not isinstance(home, dict)
            if on_module and not same(value, vars(home).get(name, MISSING)):
                found.append(Change(label, grew=value is None))
        return found


def _plot_settings() -> dict[str, Any]:
    """Return matplotlib's settings if it is loaded, without the backend that it chooses late."""
    settings = getattr(sys.modules.get("matplotlib"), "rcParams", {})
    return {name: value for name, value in dict.items(settings) if name != "backend"}


def explain_changes(changes: list[Change], lines: dict[str, int] | None = None) -> CannotSplit:
    """Return the error for hidden changes, with the remedy that suits the first one's cause."""
    change = min(changes, key=lambda change: (change.grew, change.label))
    name = _name_of(change)
    line = (lines or {}).get(name, 0)
    if not change.grew and (in_model := _explain_change_in_model(change)):
        return CannotSplit(*in_model, line, name, refuse=True)  # No other split would help.
    problem = f"it changes `{change.label}` out of sight, through a function, a method or an alias"
    remedy = "Have the function return the value, and store it in the loop's own body."
    kind = type(change.obj)
    if objects.nature(kind) == objects.PLAIN and not objects.is_users(kind):
        remedy += f" If the loop only reads `{name}`, the change is its library's bookkeeping: add --private {name}."
    elif change.grew:
        remedy += " If it is only a cache, give it a name with the word `cache` in it."
    changed = frozenset(map(_name_of, changes))
    collecting = frozenset(_name_of(each) for each in changes if each.is_longer)
    return CannotSplit(problem, remedy, line, name, not change.grew, changed, collecting)


def _explain_change_in_model(change: Change) -> tuple[str, str] | None:
    """Return the problem and the remedy, if the change is to a torch model's mode or gradients."""
    name, obj = _name_of(change), change.obj
    if change.label.endswith(".training"):
        problem = f"it switches `{name}` between training and evaluation"
        return problem, f"Call {name}.eval() or {name}.train() before the loop."
    if objects.is_one_of(obj, "torch", "Tensor") and obj.is_leaf and obj.grad is not None:
        return f"backward() leaves gradients in `{name}`", (
            f"If only the input's gradient is wanted, add --private {name}. "
            "To train a model, use %%nbpar --ddp."
        )
    return None


def _name_of(change: Change) -> str:
    return change.label.partition(".")[0]
