"""This module answers questions about the notebook's values: what they hold, and if they travel."""

import dis
import functools
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any

from nbpar.transfer import mutations
from nbpar.transfer.code.code_names import names_in, nested, users_file
from nbpar.transfer.objects.type_checks import ATOMS
from . import objects

#: Instances of these classes mean nothing in another process.
_KERNEL_ONLY = (
    ("io", "IOBase"),
    ("collections.abc", "Iterator"),
    ("tqdm.std", "tqdm"),
    ("ipywidgets", "Widget"),
    ("sqlite3", "Connection Cursor"),
    ("queue", "Queue SimpleQueue"),
    ("tempfile", "_TemporaryFileWrapper"),
)
_FOR_DRAWING = (
    ("matplotlib.artist", "Artist"),
    ("matplotlib.colors", "Colormap Normalize"),
    ("matplotlib.colorbar", "Colorbar"),
    ("matplotlib.gridspec", "GridSpecBase"),
)
_ORDINARY = ATOMS | {list, tuple, dict, set}
_PLOTTING_MODULES = (
    *(f"matplotlib.{name}" for name in ("pyplot", "patches", "lines", "collections", "cm")),
    "pylab",
    "seaborn",
)


@functools.lru_cache(maxsize=1024)
def instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(i.opname, i.argval) for part in nested(code) for i in dis.get_instructions(part)]


class Reachable:
    """This is the objects that a value holds, and the notebook's globals that its code uses."""

    def __init__(self, value: Any, namespace: dict[str, Any]) -> None:
        self.objects: list[Any] = []
        self.reads, self.sets = set[str](), set[str]()
        roots, known = [] if type(value) in ATOMS else [value], {id(namespace)}
        while roots:
            found = [root for root in roots if users_file(root) and id(root) not in known]
            known.update(map(id, found))
            found += objects.walk(roots, passed=known)
            self.objects += found
            found = [obj for obj in found if type(obj) not in objects.COMMON]
            for code in filter(None, (notebook_code(obj, namespace) for obj in found)):
                self.reads.update(names_in(code).reads, names_in(code).quoted)
                stores = "STORE_GLOBAL", "DELETE_GLOBAL"
                self.sets.update(name for op, name in instructions(code) if op in stores)
            if roots := [part for obj in found for part in module_state(obj)]:
                known.update(map(id, self.objects))


def notebook_code(obj: Any, namespace: dict[str, Any]) -> types.CodeType | None:
    """Return the code of a function or generator, if its globals are the notebook's."""
    if type(obj) is types.FunctionType and obj.__globals__ is namespace:
        return obj.__code__
    if type(obj) is types.GeneratorType and obj.gi_frame and obj.gi_frame.f_globals is namespace:
        return obj.gi_code
    return None


def module_state(obj: Any) -> list[Any]:
    """Return a module's globals, or those that a function of the user's own module reads.

    The notebook may hold the same objects, as after `from config import X`.
    """
    if issubclass(type(obj), types.ModuleType):
        return [value for name, value in vars(obj).items() if name[:2] != "__"]
    if type(obj) is types.FunctionType:
        scope = obj.__globals__
        if users_file(sys.modules.get(scope.get("__name__", ""))):
            return [scope[name] for name in names_in(obj.__code__).reads if name in scope]
    return []


class MutatedObjects:
    """This is the objects that a loop changes through one name, and the memory of their arrays."""

    def __init__(self, found: Iterable[Any]) -> None:
        immutable = tuple, frozenset, types.MethodType
        self._objects = {id(obj): obj for obj in found if type(obj) not in immutable}
        self._spans = [span for obj in self._objects.values() for span in _memory_of(obj)]

    def overlaps(self, others: Sequence[Any]) -> bool:
        """Return whether any of the others is one of these objects, or shares memory with one."""
        if not self._objects.keys().isdisjoint(map(id, others)):
            return True
        spans = (span for obj in others for span in _memory_of(obj)) if self._spans else ()
        return any(low < end and start < high for low, high in spans for start, end in self._spans)


def _memory_of(obj: Any) -> list[tuple[int, int]]:
    """Return where an object's arrays lie. For a part of a figure, that would pickle all of it."""
    has_arrays = objects.nature(type(obj)) == objects.OPAQUE and not is_figure_part(obj)
    return mutations.spans_of(obj) if has_arrays else []


def share_memory(arrays: Sequence[Any], others: Sequence[Any]) -> bool:
    """Return whether any of the arrays has memory in common with another object of the others."""
    own = [(array, span) for array in arrays for span in _memory_of(array)]
    spans = ((obj, span) for obj in others for span in _memory_of(obj)) if own else ()
    return any(
        obj is not array and low < end and start < high
        for obj, (low, high) in spans
        for array, (start, end) in own
    )


def is_progress_bar(value: Any) -> bool:
    return objects.is_one_of(value, "tqdm.std", "tqdm")


def is_plotter(value: Any) -> bool:
    """Return whether the value is a module, function or class that draws, or makes what is drawn."""
    if isinstance(value, types.ModuleType):
        return value.__name__ in (*_PLOTTING_MODULES, "matplotlib")
    if isinstance(value, type):
        return issubclass(value, objects.loaded("matplotlib.artist", "Artist"))
    return type(value) is types.FunctionType and str(value.__module__).startswith(_PLOTTING_MODULES)


def _first_member(value: Any) -> Any:
    """Return what stands for a container: its first member, or that of an array of objects."""
    for _ in range(4):
        if objects.is_one_of(value, "numpy", "ndarray") and value.dtype == object and value.size:
            value = value.flat[0]  # plt.subplots returns such an array.
        elif type(value) in (list, tuple, dict) and value:
            first = next(iter(value.values() if type(value) is dict else value))
            if type(first) in (tuple, dict):  # It is a record, whose other fields may be data.
                break
            value = first
    return value


def is_figure_part(value: Any) -> bool:
    """Return whether the value is a figure, something in one, or an array of those."""
    if objects.is_one_of(value, "numpy", "ndarray"):
        value = _first_member(value)
    return objects.is_one_of(value, "matplotlib.artist", "Artist")


def is_for_drawing(value: Any) -> bool:
    value = _first_member(value)
    return is_plotter(value) or any(objects.is_one_of(value, *kind) for kind in _FOR_DRAWING)


def is_kernel_only(value: Any) -> bool:
    """Return whether the value, or a container's first member, is of no use in a worker."""
    if type(value) in ATOMS or type(value := _first_member(value)) in _ORDINARY:
        return False
    listed = any(objects.is_one_of(value, *kind) for kind in _KERNEL_ONLY)
    return listed or is_for_drawing(value) or type(value).__module__ == "_csv"
