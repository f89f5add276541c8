"""This module finds the names that carry state from one iteration to the next.

A name is carried if an iteration reads it before setting it, if the body visibly changes its
object, if its object cannot leave the kernel, or if it shares data with one that is changed.
Changes that the syntax does not show are left for the workers' `WriteGuard` to find.
"""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.tracking import objects, values
from nbpar.notebook.loop.tracking.values import MutatedObjects, Reachable, is_kernel_only
from nbpar.transfer.code.code_names import names_in, users_file
from . import syntax
from .outline import Outline
from .symbols import Choices, SymbolTable
from .syntax import ANY_DEPTH, Write

#: These methods of a torch module often leave it as it was. If they do not, the workers notice.
_IDEMPOTENT = syntax.words("eval train to cpu zero_grad requires_grad_")


class NameAnalysis:
    """This is the role of each name that a loop uses, given what the notebook holds.

    With ``optimistic``, the `maybe_carried` names are taken for temporaries, and the workers check
    that they are. ``like`` is an earlier analysis of the same notebook, whose walks are reused.
    """

    def __init__(
        self,
        outline: Outline,
        namespace: dict[str, Any],
        choices: Choices | None = None,
        *,
        optimistic: bool = False,
        like: NameAnalysis | None = None,
    ) -> None:
        self.outline, self.namespace, self.choices = outline, namespace, choices or Choices()
        self.bound, self.private = outline.bound, self.choices.private
        self._reachable: dict[str, Reachable] = like._reachable if like else {}
        self.carried: dict[str, str] = {}
        #: This gives, by name, the objects that the kernel's program changes.
        self.mutated: dict[str, MutatedObjects] = {}
        #: This gives, by name, the visible changes that reach its objects.
        self.writes: dict[str, list[Write]] = {}
        #: These are to be copied, but share data with what the kernel's program changes.
        self.entangled: set[str] = set()
        self.used = self.expand(outline.reads)
        read_first = outline.read_before_set(self.expand)
        self.maybe_carried = {name for name, surely in read_first.items() if not surely}
        self._find_rebound(read_first.keys() - (self.maybe_carried if optimistic else ()))
        self._find_mutated()
        self._unaliased = set(self.mutated)
        self._find_aliases()

    def reachable(self, name: str) -> Reachable:
        if name not in self._reachable:
            self._reachable[name] = Reachable(self.namespace.get(name), self.namespace)
        return self._reachable[name]

    def objects_of(self, names: Iterable[str]) -> list[Any]:
        """Return all the objects that can be reached from the names."""
        return [obj for name in names for obj in self.reachable(name).objects]

    def set_by(self, names: Iterable[str]) -> set[str]:
        """Return the globals that the code behind the names can set."""
        return {target for name in names for target in self.reachable(name).sets}

    def is_temporary(self, name: str) -> bool:
        return name in self.bound and name not in self.carried and name not in self.choices.copied

    def users_code(self) -> list[types.CodeType]:
        """Return the code of the user's functions and methods that the body can reach."""
        found = self.objects_of(name for name in self.used if not self.is_temporary(name))
        return [o.__code__ for o in found if type(o) is types.FunctionType and objects.is_users(o)]

    def expand(self, names: Iterable[str]) -> set[str]:
        """Return the names, and the globals that their code can use."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.outline.functions.get(name, ())
                if not self.is_temporary(name):
                    waiting += self.reachable(name).reads | self.reachable(name).sets
        return found

    def symbols(self) -> SymbolTable:
        every = {name: self.namespace.get(name) for name in self.used | self.bound}
        outer = {name: value for name, value in every.items() if name not in self.bound}
        modules = {name for name, value in outer.items() if isinstance(value, types.ModuleType)}
        return SymbolTable(
            self.bound,
            self.choices,
            self.maybe_carried,
            self.carried,
            links={name: self.expand([name]) for name in every},
            mutated=set(self.mutated),
            unaliased={n: _columns(outer[n]) for n in self._unaliased & outer.keys() - modules},
            kernel_only={n for n, v in every.items() if n in self.carried and is_kernel_only(v)},
            plotters={name for name, value in outer.items() if values.is_plotter(value)},
            figures={name for name, value in outer.items() if values.is_for_drawing(value)},
            user_callables={n for n, v in every.items() if callable(v) and objects.is_users(v)},
            mutable={name for name in outer if self.reachable(name).objects} | self.set_by(outer),
        )

    def _carry(self, name: str, reason: str) -> None:
        if name not in self.private and name not in self.choices.copied:
            self.carried.setdefault(name, reason)

    def _find_rebound(self, read_first: set[str]) -> None:
        for name in sorted(read_first):
            line = min(self.outline.lines_setting(name), default=self.outline.loop.lineno)
            self._carry(name, f"line {line} sets for later iterations")
        self.used = self.expand(self.used)
        for function in sorted(self.used - self.bound):
            for name in self.reachable(function).sets & (self.bound | self.outline.reads):
                self._carry(name, f"`{function}` sets")

    def _find_mutated(self) -> None:
        depths: dict[str, float] = {}
        for write in self.outline.writes:
            for name, depth in self._targets(write):
                depths[name] = max(depth, depths.get(name, 0))
                self.writes.setdefault(name, []).append(write)
                self._carry(name, f"line {write.node.lineno} changes")
        for name in sorted(self.choices.changed & self.used - self.bound):
            depths[name] = ANY_DEPTH
            self._carry(name, "the loop changes out of sight")
        for name in sorted(self.used - self.bound):
            if self._must_stay(name):
                self._carry(name, "exists only in the notebook")
                depths.setdefault(name, 0)
        for name in depths.keys() & self.carried.keys() & self.namespace.keys():
            value = self.namespace[name]
            if isinstance(value, types.ModuleType):
                used = self.objects_of(self.used)
                found = [o for o in used if getattr(o, "__globals__", None) is vars(value)]
                if users_file(value):
                    within = objects.walk(values.module_state(value), depths[name] - 1)
                    found += [value, *filter(objects.is_data, within)]
            elif values.is_progress_bar(value):
                continue  # Its description changes, and not what it iterates over.
            elif is_kernel_only(value) and not hasattr(value, "__next__"):
                found = [value]
            else:
                within = objects.walk([value], depths[name], stop=lambda o: o is self.namespace)
                found = [o for o in within if o is value or objects.is_data(o)]
            self.mutated[name] = MutatedObjects(found)

    def _must_stay(self, name: str) -> bool:
        """Return whether the name is of no use in a worker. A function may finish a figure there."""
        value = self.namespace.get(name)
        if name in self.outline.reads or not is_kernel_only(value):
            return is_kernel_only(value)
        if not values.is_plotter(value):
            return values.is_figure_part(value)
        words = {word for code in self.users_code() for word in names_in(code).mentioned}
        if (plt := sys.modules.get("matplotlib.pyplot")) and plt.get_fignums():
            # The function would draw on the figure that is open here, or show it.
            return "show" in words or not ("close" in words and words & {"figure", "subplots"})
        return words.isdisjoint({"show", "close"})

    def _targets(self, write: Write, hops: int = 0) -> list[tuple[str, float]]:
        """Return the names and depths that a write reaches, also after ``row = table[k]``."""
        name, depth, node, method = write
        if self.is_temporary(name):
            # `x += 1` makes a new number more often than it changes an object. A snapshot tells.
            augmented = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
            if hops > 4 or (depth == ANY_DEPTH and method) or augmented:
                return []
            return [
                found
                for root, steps in self._assigned_from(name)
                if root != name and objects.nature(type(self.namespace.get(root))) != objects.OPAQUE
                for found in self._targets(Write(root, depth + steps, node, method), hops + 1)
            ]
        value = self.namespace.get(name)
        if name not in self.bound and objects.nature(type(value)) == objects.FIXED:
            # A module's attribute can be set, but its functions are not methods.
            return [(name, depth)] if isinstance(value, types.ModuleType) and not method else []
        if isinstance(value, type) and method and not objects.is_users(value):
            return []  # It is a class method of a library's, such as `from_estimator`.
        if depth == ANY_DEPTH and method and objects.is_one_of(value, "pandas", "DataFrame Series"):
            return []  # It shows or saves something, since a change would say inplace=True.
        if method in _IDEMPOTENT and objects.is_one_of(value, "torch.nn", "Module"):
            return []
        if method in ("add", "subtract") and hasattr(type(value), "shape"):
            return []  # On an array or a frame, these methods return a new one.
        is_direct_call = method and not hops and isinstance(node, ast.Name)
        function = getattr(type(value), method, None) if is_direct_call else None
        if isinstance(function, types.FunctionType) and objects.is_users(function):
            return [(name, ANY_DEPTH)] if _looks_stateful(function.__code__) else []
        return [(name, depth)]

    def _assigned_from(self, name: str) -> list[tuple[str, int]]:
        """Return the root and depth of each expression such as ``table[k]`` that sets the name."""
        found: list[tuple[str, int]] = []
        for node in self.outline.nodes:
            if isinstance(node, ast.Assign) and name in syntax.binds(*node.targets):
                value = node.value
                options = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
                if not any(isinstance(n, ast.Slice) for n in ast.walk(value)):  # A slice copies.
                    found += filter(None, map(syntax.root_of, options))
        return found

    def _find_aliases(self) -> None:
        for name in sorted(name for name in self.used if not self.is_temporary(name)):
            for other, mutated in self.mutated.items():
                if other != name and mutated.overlaps(self.reachable(name).objects):
                    self._unaliased.discard(other)
                    self.entangled |= {name} & self.choices.copied
                    self._carry(name, f"shares data with `{other}`, which {self.carried[other]}")


def _columns(value: Any) -> set[str] | None:
    """Return the columns that can be read as attributes, or None if it is not a DataFrame."""
    if not objects.is_one_of(value, "pandas", "DataFrame"):
        return None
    return {c for c in value.columns if isinstance(c, str) and not hasattr(type(value), c)}


def _looks_stateful(code: types.CodeType) -> bool:
    stores = any(op in ("STORE_ATTR", "STORE_SUBSCR") for op, _ in values.instructions(code))
    return stores or not syntax.MUTATING_METHODS.isdisjoint(set(code.co_names) - {"write"})
