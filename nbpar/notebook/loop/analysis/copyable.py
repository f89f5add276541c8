"""This module tells which carried names each worker could have a copy of.

That suits state which quick statements change, and objects which each iteration overwrites. It
does not suit state that collects the results of slow work. `worker.copies` has the mechanism.
"""

import ast
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

from nbpar.notebook.loop.messages import is_own_name
from nbpar.notebook.loop.tracking import estimators, objects, values
from nbpar.notebook.loop.tracking.copied_objects import paths_in_copies
from nbpar.transfer.code.code_names import nested
from . import membership, syntax
from .carried_state import NameAnalysis
from .catch_up import CatchUp
from .syntax import Write

#: These methods build on what their object held before.
_CONTINUING = syntax.MUTATING_METHODS | {"step", "backward", "partial_fit", "train_on_batch"}
_COPYING = syntax.words("clone copy deepcopy")


def is_fit(call: ast.AST) -> bool:
    name = syntax.callee(call)
    return isinstance(getattr(call, "func", None), ast.Attribute) and name.split("_")[0] == "fit"


def fitted_by_body(analysis: NameAnalysis) -> set[str]:
    """Return the names that hold an estimator which the body seems to fit, also in an inner loop."""
    waiting: list[ast.AST] = [call.func for call in analysis.outline.calls if is_fit(call)]
    names: set[str] = set()
    while waiting:
        if _COPYING.isdisjoint(map(syntax.callee, syntax.calls(node := waiting.pop()))):
            new = syntax.reads(node) - names
            names |= new
            for other in analysis.outline.nodes:
                if isinstance(other, ast.For) and syntax.binds(other.target) & new:
                    waiting.append(other.iter)
                elif isinstance(other, ast.Assign) and syntax.binds(*other.targets) & new:
                    waiting.append(other.value)
    held = {name: analysis.reachable(name).objects for name in names - analysis.bound}
    return {name for name, found in held.items() if any(map(estimators.is_estimator, found))}


class Copyable:
    """This judges names by an analysis in which none is copied."""

    def __init__(self, analysis: NameAnalysis) -> None:
        self._analysis, self._outline = analysis, analysis.outline
        self._words = set(self._words_in_code())
        asks = self._words & {"hasattr", "getattr"} and any(w.endswith("_") for w in self._words)
        self._may_ask_if_fitted = bool(asks or self._words & estimators.ASKING)

    def _words_in_code(self) -> Iterator[str]:
        """Yield the functions, methods, keywords and strings of the body and the user's code."""
        for node in syntax.walk(*self._outline.loop.body):
            match node:
                case ast.Constant(str(word)) | ast.keyword(str(word)) | ast.Name(word):
                    yield word
                case ast.Call():
                    yield syntax.callee(node)
        for code in (part for each in self._analysis.users_code() for part in nested(each)):
            yield from (name for name in code.co_names if not name.endswith("_"))
            for constant in code.co_consts:
                parts = constant if type(constant) is tuple else [constant]
                yield from (part for part in parts if isinstance(part, str))

    def _objects(self, name: str) -> list[Any]:
        return paths_in_copies(self._analysis.namespace, [name], without_fits=True).objects()

    def has_estimators(self, name: str) -> bool:
        """Return whether the name holds estimators whose earlier fits a worker may remove."""
        return not self._may_ask_if_fitted and any(map(estimators.fits_afresh, self._objects(name)))

    def can_travel(self, name: str) -> bool:
        """Return whether a worker's copy could stand in for the notebook's own value."""
        analysis, namespace = self._analysis, self._analysis.namespace
        if name not in namespace or name in analysis.set_by(analysis.used - analysis.bound):
            return False
        found = self._objects(name)
        if is_own_name(name) and not isinstance(namespace[name], list):
            return False  # It is the frame of an `apply`, and not the notebook's own.
        if name not in analysis.bound and not found:
            return False
        if any(values.is_kernel_only(obj) or _is_shared(obj) for obj in found):
            return False
        learns = "load_state_dict" not in self._words or self._words & {"backward", "step"}
        if learns and any(
            getattr(obj, "requires_grad", False) for obj in filter(_is_tensor, found)
        ):
            return False
        if not {*map(id, found)}.isdisjoint(self._in_modules()):
            return False  # A worker's module may hold the same object, or another.
        may_continue = self._words & estimators.CONTINUING or any(map(estimators.continues, found))
        if may_continue and any(map(estimators.is_estimator, found)):
            return False
        arrays = [obj for obj in found if objects.dense_bytes(obj)]
        others = analysis.objects_of(n for n in analysis.used if not analysis.is_temporary(n))
        return not values.share_memory(arrays, others)

    def _in_modules(self) -> set[int]:
        """Return the ids of the globals of the user's modules, and of the modules of the values."""
        analysis = self._analysis
        reached = analysis.objects_of(n for n in analysis.used if not analysis.is_temporary(n))
        homes = {sys.modules.get(type(obj).__module__) for obj in reached} - {None}
        modules = [home for home in homes if vars(home) is not analysis.namespace]
        return {id(part) for obj in (*reached, *modules) for part in values.module_state(obj)}

    def is_predictable(self, name: str, catch_up: CatchUp) -> bool:
        """Return whether each visible change is one that the catching up makes, or an overwrite."""
        if name in catch_up.missed:
            return False
        if name in self._analysis.bound:
            return not self.missed_writes(name, catch_up)
        return all(self._overwrites(name, write) for write in self.missed_writes(name, catch_up))

    def can_ask(self, name: str) -> bool:
        return membership.can_ask_early(self._analysis, name)

    def is_asked(self, name: str, catch_up: CatchUp) -> bool:
        tests = (node for node in self._outline.nodes if membership.container_of(node) == name)
        return all(id(test) in catch_up.kept for test in tests)

    def missed_writes(self, name: str, catch_up: CatchUp) -> list[Write]:
        return [w for w in self._analysis.writes.get(name, ()) if id(w.node) not in catch_up.kept]

    def _overwrites(self, name: str, write: Write) -> bool:
        if write.method == "load_state_dict":
            return True
        if write.method:
            if write.method.split("_")[0] in ("fit", "set") and any(
                map(estimators.is_estimator, self._objects(name))
            ):
                return True
            # A library's other methods may have effects elsewhere, as a logger's do.
            is_users = objects.is_users(type(self._analysis.namespace[name]))
            return is_users and write.method not in _CONTINUING and self._is_read(name)
        assigns = [node for node in self._outline.nodes if isinstance(node, ast.Assign)]
        stores = [(target, node.value) for node in assigns for target in node.targets]
        for target, value in stores:
            if getattr(target, "value", None) is write.node:
                text = ast.unparse(target)
                # A second store to the same place may put the old value back.
                is_twice = sum(ast.unparse(other) == text for other, _ in stores) > 1
                is_same_place = not syntax.reads(target) & self._analysis.bound
                return (is_same_place or is_twice) and name not in syntax.reads(value)
        return False

    def _is_read(self, name: str) -> bool:
        """Return whether the body does more with the name than to call methods for their effect."""
        uses = [n for n in self._outline.nodes if isinstance(n, ast.Name) and n.id == name]
        return len(uses) > len(self._analysis.writes[name])


def _is_tensor(obj: Any) -> bool:
    return objects.is_one_of(obj, "torch", "Tensor")


def _is_shared(obj: Any) -> bool:
    """Return whether the object is in memory that processes share, as a GPU's is taken to be."""
    if _is_tensor(obj):
        return bool(obj.is_shared())
    while objects.is_one_of(obj, "numpy", "ndarray"):
        if objects.is_one_of(obj, "numpy", "memmap"):
            return True
        obj = getattr(obj.base, "obj", obj.base)
    return isinstance(obj, ctypes.Array) or type(obj).__module__.startswith("multiprocessing.")
