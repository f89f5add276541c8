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

from ...transfer import changes
from ...transfer.reach import names_in, nested, users_file
from .. import flow
from . import objects, syntax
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
_CANVASES = ("matplotlib.pyplot", "pylab", "seaborn")


@functools.lru_cache(maxsize=1024)
def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(i.opname, i.argval) for part in nested(code) for i in dis.get_instructions(part)]


@dataclass
class Reach:
    """The objects that a value holds, and the globals that its code reads and sets."""

    objects: list[Any] = field(default_factory=list)
    reads: set[str] = field(default_factory=set)
    sets: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, value: Any, namespace: dict[str, Any]) -> Reach:
        reach, roots = cls(), [value]
        known: set[int] = set()
        while roots:
            modules = [root for root in roots if users_file(root)]
            inside = objects.walk(roots, stop=lambda obj: obj is namespace or id(obj) in known)
            found = [obj for obj in (*modules, *inside) if id(obj) not in known]
            known.update(map(id, found))
            reach.objects += found
            roots = [part for obj in found for part in _module_state(obj)]
        for obj in reach.objects:
            if type(obj) is types.FunctionType and obj.__globals__ is namespace:
                code = obj.__code__
            elif type(obj) is types.GeneratorType and obj.gi_frame:
                if obj.gi_frame.f_globals is not namespace:
                    continue
                code = obj.gi_code
            else:
                continue
            reach.reads.update(names_in(code).reads, names_in(code).quoted)
            reach.sets.update(name for op, name in _instructions(code) if op in _STORES)
        return reach


def _module_state(obj: Any) -> list[Any]:
    """The user's own modules may hold the notebook's objects, as after `from config import X`."""
    if issubclass(type(obj), types.ModuleType):
        return [value for name, value in vars(obj).items() if name[:2] != "__"]
    if type(obj) is types.FunctionType:
        module = sys.modules.get(obj.__globals__.get("__name__", ""))
        if users_file(module):
            scope = obj.__globals__
            return [scope[name] for name in names_in(obj.__code__).reads if name in scope]
    return []


class Territory:
    """Objects that are changed, and their memory."""

    def __init__(self, found: Iterable[Any]) -> None:
        self._objects = {
            id(obj): obj for obj in found if type(obj) not in (tuple, frozenset, types.MethodType)
        }
        self._spans = [span for obj in self._objects.values() for span in self._memory(obj)]

    @staticmethod
    def _memory(obj: Any) -> list[tuple[int, int]]:
        return changes.spans_of(obj) if objects.nature(type(obj)) == objects.OPAQUE else []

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


def lives_here(value: Any) -> bool:
    if objects.is_a(value, "numpy", "ndarray") and value.dtype == object and value.size:
        value = value.flat[0]  # what plt.subplots returns
    elif type(value) in (list, tuple, dict) and value:
        value = next(iter(value.values() if type(value) is dict else value))
    resident = any(objects.is_a(value, *kind) for kind in _RESIDENTS)
    return resident or draws(value) or type(value).__module__ == "_csv"


class Roles:
    def __init__(
        self,
        loop: ast.For,
        namespace: dict[str, Any],
        private: frozenset[str],
        *,
        hopeful: bool = False,
        like: Roles | None = None,
    ) -> None:
        """With ``hopeful``, the `doubtful` names are taken for temporaries. Workers check that."""
        self.loop, self.namespace, self.private = loop, namespace, private
        self.bound = syntax.binds(loop.target, *loop.body)
        self._reaches: dict[str, Reach] = like._reaches if like else {}
        #: Names that an iteration may read without having set them, if a branch is skipped.
        self.doubtful: set[str] = set()
        #: Names that the loop binds to figures and axes.
        self.fixtures: set[str] = set()
        self._inside = self._local_functions()
        #: The names that only the notebook can use, each with the reason.
        self.carried: dict[str, str] = {}
        #: What the notebook's part of the loop changes, by name.
        self.territories: dict[str, Territory] = {}
        #: Those changed only by ``name[key] = ...`` and known by no other name.
        self.unaliased: set[str] = set()
        direct = {name for statement in loop.body for name in syntax.reads(statement)}
        self.used = self.through(direct)
        self._find_rebound(direct, hopeful)
        self._find_changed(direct)
        self._find_aliases()

    def reach(self, name: str) -> Reach:
        if name not in self._reaches:
            self._reaches[name] = Reach.of(self.namespace.get(name), self.namespace)
        return self._reaches[name]

    def through(self, names: Iterable[str]) -> set[str]:
        """These names, and the globals that their code can use."""
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                waiting += self._inside.get(name, ())
                if name not in self.bound or name in self.carried:
                    waiting += self.reach(name).reads | self.reach(name).sets
        return found

    def is_work(self, node: ast.AST) -> bool:
        """Whether it is a call that could be slow."""
        if not isinstance(node, ast.Call) or syntax.callee(node).startswith("__"):
            return False
        if syntax.callee(node) in syntax.LIGHT | syntax.MUTATORS | syntax.CHANGERS:
            # The user's own function is work, whatever it is called.
            value = self.namespace.get(getattr(node.func, "id", ""))
            return getattr(value, "__module__", None) == "__main__"
        start = syntax.chain(node.func)
        return not (start and self._is_fixture(start[0]))

    def _is_fixture(self, name: str) -> bool:
        """Whether it is a figure, a file or the like, whose methods belong in the notebook."""
        return name in self.fixtures or lives_here(self.namespace.get(name))

    def is_container(self, name: str) -> bool:
        return objects.nature(type(self.namespace.get(name))) == objects.CONTAINER

    def _local_functions(self) -> dict[str, set[str]]:
        """A function made in the body reads its globals when it is called."""
        found: dict[str, set[str]] = {}
        for node in (n for statement in self.loop.body for n in syntax.own_nodes(statement)):
            value = node.value if isinstance(node, ast.Assign) else node
            if isinstance(node, ast.stmt) and isinstance(value, syntax.DEFERRED):
                for name in syntax.binds(node):
                    found.setdefault(name, set()).update(syntax.reads(value))
        return found

    def _carry(self, name: str, reason: str) -> None:
        if name not in self.private:
            self.carried.setdefault(name, reason)

    def _line(self, name: str) -> int:
        nodes = (n for statement in self.loop.body for n in syntax.own_nodes(statement))
        return next(
            (n.lineno for n in nodes if name in flow.names_bound(n) and hasattr(n, "lineno")),
            self.loop.lineno,
        )

    def _find_rebound(self, direct: set[str], hopeful: bool) -> None:
        start = ast.Assign([self.loop.target], ast.Constant(None))
        early = flow.analyse([start, *self.loop.body], through=self.through).reads
        self.doubtful = {name for name in early.keys() & self.bound if not early[name]}
        for name in sorted(early.keys() & self.bound - (self.doubtful if hopeful else set())):
            self._carry(name, f"line {self._line(name)} sets for later iterations")
        self.used = self.through(self.used)
        for user in sorted(self.used - self.bound):
            for name in self.reach(user).sets & (self.bound | direct):
                self._carry(name, f"`{user}` sets")

    def _find_changed(self, direct: set[str]) -> None:
        depths: dict[str, float] = {}
        for statement in self.loop.body:
            for write in syntax.writes(statement):
                for name, depth in self._origins(write):
                    depths[name] = max(depth, depths.get(name, 0))
                    self._carry(name, f"line {write.node.lineno} changes")
        for name in sorted(direct - self.bound):
            if lives_here(self.namespace.get(name)):
                self._carry(name, "exists only in the notebook")
                depths.setdefault(name, 0)
        for name in depths.keys() & self.carried.keys() & self.namespace.keys():
            value = self.namespace[name]
            if isinstance(value, types.ModuleType):
                own = (o for n in self.used for o in self.reach(n).objects)
                found = [o for o in own if getattr(o, "__globals__", None) is vars(value)]
                if users_file(value):
                    within = objects.walk(_module_state(value), depths[name] - 1)
                    found += [value, *filter(objects.is_data, within)]
            elif objects.is_a(value, "tqdm.std", "tqdm"):
                continue  # Its description changes, and not what it iterates over.
            elif lives_here(value) and not hasattr(value, "__next__"):
                found = [value]
            else:
                within = objects.walk([value], depths[name], stop=lambda o: o is self.namespace)
                found = [o for o in within if o is value or objects.is_data(o)]
            self.territories[name] = Territory(found)

    def _origins(self, write: Write, hops: int = 0) -> list[tuple[str, float]]:
        """The notebook's names that a write goes to, through temporaries such as ``row = table[k]``."""
        name, depth, node, method = write
        if name in self.bound and name not in self.carried:
            if hops > 4 or (depth == ANY_DEPTH and method) or self._is_augmented(node):
                return []
            return [
                found
                for root, steps in self._sources(name)
                if root != name and objects.nature(type(self.namespace.get(root))) != objects.OPAQUE
                for found in self._origins(Write(root, depth + steps, node, method), hops + 1)
            ]
        value = self.namespace.get(name)
        if name not in self.bound and objects.nature(type(value)) == objects.FIXED:
            # A module's attribute can be set, but its functions are not methods.
            return [(name, depth)] if isinstance(value, types.ModuleType) and not method else []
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
        for node in (n for statement in self.loop.body for n in syntax.own_nodes(statement)):
            if isinstance(node, ast.Assign) and name in syntax.binds(*node.targets):
                value = node.value
                options = [value.body, value.orelse] if isinstance(value, ast.IfExp) else [value]
                copies = any(isinstance(n, ast.Slice) for n in ast.walk(value))
                found += [start for v in options if (start := syntax.chain(v)) and not copies]
        return found

    def _find_aliases(self) -> None:
        self.unaliased = set(self.territories)
        for name in sorted(self.used - (self.bound - self.carried.keys())):
            for other, territory in self.territories.items():
                if other != name and territory.meets(self.reach(name).objects):
                    self.unaliased.discard(other)
                    self._carry(name, f"shares data with `{other}`, which {self.carried[other]}")


def _looks_stateful(method: types.FunctionType) -> bool:
    stores = any(op in ("STORE_ATTR", "STORE_SUBSCR") for op, _ in _instructions(method.__code__))
    return stores or not syntax.MUTATORS.isdisjoint(set(method.__code__.co_names) - {"write"})
