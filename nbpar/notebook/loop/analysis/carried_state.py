"""Which names carry state from one iteration to the next, directly or through other names."""

from __future__ import annotations

import ast
import dis
import functools
import sys
import types
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbpar.notebook.loop.tracking import objects
from nbpar.transfer import mutations
from nbpar.transfer.code.code_names import names_in, nested, users_file

from . import syntax
from .facts import SymbolTable
from .outline import Outline
from .syntax import ANY_DEPTH, Write

_STORES = ("STORE_GLOBAL", "DELETE_GLOBAL")
#: Objects that mean nothing in another process.
_RESIDENTS = (
    ("io", "IOBase"),
    ("collections.abc", "Iterator"),
    ("matplotlib.artist", "Artist"),
    ("tqdm.std", "tqdm"),
    ("ipywidgets", "Widget"),
    ("sqlite3", "Connection Cursor"),
    ("queue", "Queue SimpleQueue"),
    ("tempfile", "_TemporaryFileWrapper"),
)
_ORDINARY = objects.ATOMS | {list, tuple, dict, set}
_CANVASES = ("matplotlib.pyplot", "pylab", "seaborn")
#: Methods of a torch module that often leave it as it was. If they do not, the workers notice.
_SETTLING = syntax.words("eval train to cpu zero_grad requires_grad_")


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(i.opname, i.argval) for part in nested(code) for i in dis.get_instructions(part)]


@dataclass
class Reachable:
    """The objects that a value holds, and the globals that its code reads and sets."""

    objects: list[Any] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    sets: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, value: Any, namespace: dict[str, Any]) -> Reachable:
        reachable, roots = cls(), [] if type(value) in objects.ATOMS else [value]
        known, others = {id(namespace)}, list[Any]()
        while roots:
            modules = [root for root in roots if users_file(root)]
            found = [obj for obj in modules if id(obj) not in known]
            known.update(map(id, found))
            found += objects.walk(roots, passed=known)
            reachable.objects += found
            found = [obj for obj in found if type(obj) not in objects.COMMON]
            others += found
            if roots := [part for obj in found for part in module_state(obj)]:
                known.update(map(id, reachable.objects))
        for obj in others:
            if type(obj) is types.FunctionType and obj.__globals__ is namespace:
                code = obj.__code__
            elif type(obj) is types.GeneratorType and obj.gi_frame:
                if obj.gi_frame.f_globals is not namespace:
                    continue
                code = obj.gi_code
            else:
                continue
            reachable.reads.update(names_in(code).reads, names_in(code).quoted)
            reachable.sets.update(name for op, name in _instructions(code) if op in _STORES)
        return reachable


def module_state(obj: Any) -> list[Any]:
    """The user's own modules may hold the notebook's objects, as after `from config import X`."""
    if issubclass(type(obj), types.ModuleType):
        return [value for name, value in vars(obj).items() if name[:2] != "__"]
    if type(obj) is types.FunctionType:
        module = sys.modules.get(obj.__globals__.get("__name__", ""))
        if users_file(module):
            scope = obj.__globals__
            return [scope[name] for name in names_in(obj.__code__).reads if name in scope]
    return []


class MutatedObjects:
    """Objects that are changed, and their memory."""

    def __init__(self, found: Iterable[Any]) -> None:
        self._objects = {
            id(obj): obj for obj in found if type(obj) not in (tuple, frozenset, types.MethodType)
        }
        self._spans = [span for obj in self._objects.values() for span in self._memory(obj)]

    @staticmethod
    def _memory(obj: Any) -> list[tuple[int, int]]:
        return mutations.spans_of(obj) if objects.nature(type(obj)) == objects.OPAQUE else []

    def meets(self, others: Sequence[Any]) -> bool:
        if not self._objects.keys().isdisjoint(map(id, others)):
            return True
        spans = (span for obj in others for span in self._memory(obj)) if self._spans else ()
        return any(low < end and start < high for low, high in spans for start, end in self._spans)


def draws(value: Any) -> bool:
    """Whether a module or function works on matplotlib's current figure."""
    if isinstance(value, types.ModuleType):
        return value.__name__ in _CANVASES
    return type(value) is types.FunctionType and str(value.__module__).startswith(_CANVASES)


def is_kernel_only(value: Any) -> bool:
    if type(value) in objects.ATOMS or type(value) is types.FunctionType:
        return draws(value)
    if objects.is_a(value, "numpy", "ndarray") and value.dtype == object and value.size:
        value = value.flat[0]  # what plt.subplots returns
    elif type(value) in (list, tuple, dict) and value:
        value = next(iter(value.values() if type(value) is dict else value))
    if type(value) in _ORDINARY:
        return False
    resident = any(objects.is_a(value, *kind) for kind in _RESIDENTS)
    return resident or draws(value) or type(value).__module__ == "_csv"


class NameAnalysis:
    def __init__(
        self,
        outline: Outline,
        namespace: dict[str, Any],
        private: frozenset[str],
        *,
        optimistic: bool = False,
        like: NameAnalysis | None = None,
    ) -> None:
        """With ``hopeful``, the `doubtful` names are taken for temporaries. Workers check that."""
        self.outline, self.namespace, self.private = outline, namespace, private
        self.bound = outline.bound
        self._reaches: dict[str, Reachable] = like._reaches if like else {}
        self.maybe_carried: set[str] = set()
        self.carried: dict[str, str] = {}
        #: What the notebook's part of the loop changes, by name.
        self.mutated: dict[str, MutatedObjects] = {}
        self._unaliased: set[str] = set()
        self.used = self.through(outline.reads)
        self._find_rebound(optimistic)
        self._find_changed()
        self._find_aliases()

    def reachable(self, name: str) -> Reachable:
        if name not in self._reaches:
            self._reaches[name] = Reachable.of(self.namespace.get(name), self.namespace)
        return self._reaches[name]

    def through(self, names: Iterable[str]) -> set[str]:
        """These names, and the globals that their code can use."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self.outline.functions.get(name, ())
                if name not in self.bound or name in self.carried:
                    waiting += self.reachable(name).reads | self.reachable(name).sets
        return found

    def symbols(self) -> SymbolTable:
        values = {name: self.namespace.get(name) for name in self.used | self.bound}
        outside = {name: value for name, value in values.items() if name not in self.bound}
        set_by_code = (self.reachable(name).sets for name in outside)
        return SymbolTable(
            self.bound,
            self.private,
            self.maybe_carried,
            self.carried,
            links={name: self.through([name]) for name in values},
            changed=set(self.mutated),
            unaliased={
                name: _columns(outside[name])
                for name in self._unaliased & outside.keys()
                if not isinstance(outside[name], types.ModuleType)
            },
            kernel_only={n for n, v in values.items() if n in self.carried and is_kernel_only(v)},
            plotters={name for name, value in outside.items() if draws(value)},
            users={n for n, v in values.items() if callable(v) and objects.is_users(v)},
            mutable={name for name in outside if self.reachable(name).objects}.union(*set_by_code),
        )

    def _carry(self, name: str, reason: str) -> None:
        if name not in self.private:
            self.carried.setdefault(name, reason)

    def _find_rebound(self, optimistic: bool) -> None:
        early = self.outline.read_before_set(self.through)
        self.maybe_carried = {name for name, surely in early.items() if not surely}
        for name in sorted(early.keys() - (self.maybe_carried if optimistic else set())):
            line = min(self.outline.lines_setting(name), default=self.outline.loop.lineno)
            self._carry(name, f"line {line} sets for later iterations")
        self.used = self.through(self.used)
        for user in sorted(self.used - self.bound):
            for name in self.reachable(user).sets & (self.bound | self.outline.reads):
                self._carry(name, f"`{user}` sets")

    def _find_changed(self) -> None:
        depths: dict[str, float] = {}
        for write in self.outline.writes:
            for name, depth in self._senders(write):
                depths[name] = max(depth, depths.get(name, 0))
                self._carry(name, f"line {write.node.lineno} changes")
        for name in sorted(self.outline.reads - self.bound):
            if is_kernel_only(self.namespace.get(name)):
                self._carry(name, "exists only in the notebook")
                depths.setdefault(name, 0)
        for name in depths.keys() & self.carried.keys() & self.namespace.keys():
            value = self.namespace[name]
            if isinstance(value, types.ModuleType):
                own = (o for n in self.used for o in self.reachable(n).objects)
                found = [o for o in own if getattr(o, "__globals__", None) is vars(value)]
                if users_file(value):
                    within = objects.walk(module_state(value), depths[name] - 1)
                    found += [value, *filter(objects.is_data, within)]
            elif objects.is_a(value, "tqdm.std", "tqdm"):
                continue  # Its description changes, and not what it iterates over.
            elif is_kernel_only(value) and not hasattr(value, "__next__"):
                found = [value]
            else:
                within = objects.walk([value], depths[name], stop=lambda o: o is self.namespace)
                found = [o for o in within if o is value or objects.is_data(o)]
            self.mutated[name] = MutatedObjects(found)

    def _senders(self, write: Write, hops: int = 0) -> list[tuple[str, float]]:
        """The notebook's names that a write goes to, through temporaries such as ``row = table[k]``."""
        name, depth, node, method = write
        if name in self.bound and name not in self.carried:
            if hops > 4 or (depth == ANY_DEPTH and method) or self._is_augmented(node):
                return []
            return [
                found
                for root, steps in self._sources(name)
                if root != name and objects.nature(type(self.namespace.get(root))) != objects.OPAQUE
                for found in self._senders(Write(root, depth + steps, node, method), hops + 1)
            ]
        value = self.namespace.get(name)
        if name not in self.bound and objects.nature(type(value)) == objects.FIXED:
            # A module's attribute can be set, but its functions are not methods.
            return [(name, depth)] if isinstance(value, types.ModuleType) and not method else []
        if depth == ANY_DEPTH and method and objects.is_a(value, "pandas", "DataFrame Series"):
            return []  # It shows or saves something; a change would say inplace=True.
        if method in _SETTLING and objects.is_a(value, "torch.nn", "Module"):
            return []
        if method in ("add", "subtract") and hasattr(type(value), "shape"):
            return []  # An array's or a frame's gives a new one.
        function = getattr(type(value), method, None) if isinstance(node, ast.Name) else None
        if (
            method
            and not hops
            and isinstance(function, types.FunctionType)
            and objects.is_users(function)
        ):
            return [(name, ANY_DEPTH)] if _looks_stateful(function) else []
        return [(name, depth)]

    def _is_augmented(self, node: ast.expr) -> bool:
        """``x += 1`` more often makes a new number than changes an object; the watch will tell."""
        return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)

    def _sources(self, name: str) -> list[tuple[str, int]]:
        found = []
        for node in self.outline.nodes:
            if isinstance(node, ast.Assign) and name in syntax.binds(*node.targets):
                value = node.value
                options = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
                copies = any(isinstance(n, ast.Slice) for n in ast.walk(value))
                found += [start for v in options if (start := syntax.chain(v)) and not copies]
        return found

    def _find_aliases(self) -> None:
        self._unaliased = set(self.mutated)
        for name in sorted(self.used - (self.bound - self.carried.keys())):
            for other, mutated in self.mutated.items():
                if other != name and mutated.meets(self.reachable(name).objects):
                    self._unaliased.discard(other)
                    self._carry(name, f"shares data with `{other}`, which {self.carried[other]}")


def _columns(value: Any) -> set[str] | None:
    if not objects.is_a(value, "pandas", "DataFrame"):
        return None
    return {c for c in value.columns if isinstance(c, str) and not hasattr(type(value), c)}


def _looks_stateful(method: types.FunctionType) -> bool:
    stores = any(op in ("STORE_ATTR", "STORE_SUBSCR") for op, _ in _instructions(method.__code__))
    return stores or not syntax.MUTATORS.isdisjoint(set(method.__code__.co_names) - {"write"})
