"""This module walks the objects that a loop can reach, without running any of the user's code."""

import collections
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from nbpar.adapters import torch_internals
from nbpar.transfer.code.code_names import is_users_module
from nbpar.transfer.objects.members import attributes_of, closure_of, slots_of
from nbpar.transfer.objects.type_checks import ATOMS, HEAP_TYPE, CachedFunction, loaded_classes
from nbpar.transfer.pickler import recipe_of
from nbpar.transfer.reducers import archives, rng, torch_modules, wrappers

T = TypeVar("T")

#: A type's nature says how to look into it. A FIXED value never changes, or is meant to differ in
#: each process. A PLAIN one has only attributes. An OPAQUE one keeps its state in C, where only
#: pickling can see it.
FIXED, CONTAINER, PLAIN, CODE, OPAQUE = range(5)

_CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque)
_BUILT_IN = frozenset(_CONTAINERS)
#: These types hold most data, and `members_of` reads them in bulk.
COMMON = frozenset({dict, list, tuple})
_CODE = (type, types.FunctionType, types.MethodType, types.BuiltinMethodType, CachedFunction)
_WRAPPERS = (functools.partial, staticmethod, classmethod, property, functools.cached_property)
_FIXED = (
    ("builtins", "str bytes int float slice"),
    ("types", "ModuleType CodeType GetSetDescriptorType MemberDescriptorType"),
    ("datetime", "date time timedelta tzinfo"),
    ("decimal", "Decimal"),
    ("enum", "Enum"),
    ("fractions", "Fraction"),
    ("logging", "Logger"),
    ("pathlib", "PurePath"),
    ("re", "Pattern"),
    ("numpy", "number bool_ datetime64 dtype ufunc"),
    ("torch", "dtype device Size"),
)
_OPAQUE = ("torch", "Tensor"), ("pandas.core.generic", "NDFrame"), ("matplotlib.artist", "Artist")


def loaded(module: str, names: str) -> tuple[type, ...]:
    return loaded_classes(module, *names.split())


def is_one_of(obj: object, module: str, names: str) -> bool:
    return module in sys.modules and issubclass(type(obj), loaded(module, names))


def is_users(definition: Any) -> bool:
    return is_users_module(getattr(definition, "__module__", None))


def _nature(kind: Any) -> int:
    fixed = tuple(k for module, names in _FIXED for k in loaded(module, names))
    if kind in ATOMS or issubclass(kind, fixed) or rng.is_generator(kind):
        return FIXED
    if issubclass(kind, types.SimpleNamespace):  # This includes nbpar's holders of user values.
        return PLAIN
    if kind is object or str(kind.__module__).startswith(("nbpar.", "typing", "_abc", "IPython")):
        return FIXED
    if issubclass(kind, _CONTAINERS):
        return CONTAINER
    if issubclass(kind, _CODE + _WRAPPERS) or wrappers.is_compiled_function(kind):
        return CODE
    if archives.may_be_archive(kind) or torch_modules.is_compiled(kind):
        return OPAQUE
    if issubclass(kind, BaseException):
        return PLAIN
    if issubclass(kind, tuple(k for module, names in _OPAQUE for k in loaded(module, names))):
        return OPAQUE
    for base in kind.__mro__[:-1]:
        members = vars(base)
        reduces = "__reduce__" in members or "__reduce_ex__" in members
        if isinstance(members.get("__new__"), types.BuiltinFunctionType) or (
            reduces and not is_users(base)
        ):
            return OPAQUE
    return PLAIN if kind.__dictoffset__ or hasattr(kind, "__slots__") else OPAQUE


class _ByType(dict[type, T]):
    def __init__(self, work_out: Callable[[type], T]) -> None:
        self._work_out = work_out

    def __missing__(self, kind: type) -> T:
        return self.setdefault(kind, self._work_out(kind))


_NATURES, _SLOTS = _ByType(_nature), _ByType(slots_of)
nature = _NATURES.__getitem__


def forget_types() -> None:
    """Empty the tables after a loop, or they would keep the notebook's classes alive."""
    for table in (_NATURES, _SLOTS):
        for kind in [kind for kind in table if kind.__flags__ & HEAP_TYPE]:
            del table[kind]


def is_simple(values: Sequence[Any]) -> bool:
    """Return whether none of the values can change or needs to keep its identity."""
    if ATOMS.issuperset(map(type, values)):
        return True
    for value in values:
        kind = type(value)
        if kind not in ATOMS and not (is_simple(value) if kind is tuple else nature(kind) == FIXED):
            return False
    return True


def contents(obj: Any) -> list[Any]:
    """Return a container's members. For a dict, they are its keys and then its values."""
    kind = type(obj)
    if kind is dict:
        return [*obj, *obj.values()]
    if kind is list or kind is tuple:
        return [*obj]
    if issubclass(kind, dict):
        base: Any = collections.OrderedDict if issubclass(kind, collections.OrderedDict) else dict
        return [*base.keys(obj), *base.values(obj)]
    for base in _CONTAINERS:
        if issubclass(kind, base):
            return list(base.__iter__(obj))
    return []


def members_of(containers: list[Any]) -> list[Any]:
    """Return all that some `COMMON` containers hold, in no order, with no Python code for each."""
    # The collector is shown every member, except for keys that are all strings.
    return gc.get_referents(*containers)


def without_atoms(values: list[Any]) -> list[Any]:
    if ATOMS.issuperset(map(type, values)):
        return []
    is_atom = map(ATOMS.__contains__, map(type, values))
    return list(itertools.compress(values, map(operator.not_, is_atom)))


def attributes(obj: Any) -> dict[str, Any]:
    kind = type(obj)
    if kind in _BUILT_IN:
        return {}
    return _parts_of_code(obj) if nature(kind) == CODE else attributes_of(obj, _SLOTS[kind])


def _parts_of_code(obj: Any) -> dict[str, Any]:
    if isinstance(obj, type):
        if not is_users(obj):
            return {}
        members = {k: v for k, v in vars(obj).items() if k[:2] != "__" or callable(v)}
        if recipe_of(obj):  # The rest is the library's own, which fills parts of it on first use.
            members = {k: v for k, v in members.items() if _is_written_by_user(k, v)}
        return members | {"__bases__": obj.__bases__}
    if isinstance(obj, types.FunctionType):
        found = {"__wrapped__": vars(obj).get("__wrapped__")}
        if is_users(obj) and not _is_made_by_library(obj):
            found |= vars(obj) | {"__defaults__": obj.__defaults__}
            found["__kwdefaults__"] = obj.__kwdefaults__
            found |= closure_of(obj)
        return found
    names = "__self__", "__func__", "__wrapped__", "func", "args", "keywords", "fget", "fset"
    found = {name: getattr(obj, name) for name in names if hasattr(obj, name)}
    if wrappers.is_compiled_function(type(obj)):
        found.setdefault("__wrapped__", wrappers.wrapped_by(obj))
    return found


def _is_written_by_user(name: str, member: Any) -> bool:
    if nature(type(member)) == CODE and not isinstance(member, type):
        return type(member) in (types.FunctionType, *_WRAPPERS)
    return name[0] != "_" and type(member) in (*ATOMS, *_CONTAINERS, *loaded("numpy", "ndarray"))


def _is_made_by_library(function: types.FunctionType) -> bool:
    """Return whether a function only looks like the user's, and has a compiler's state inside."""
    if "__wrapped__" not in vars(function):
        return False
    return bool(torch_internals.compiled_function_parts(function) or recipe_of(function))


def held(obj: Any) -> list[Any]:
    """Return the objects that are one step inside this one. An iterator shows its source."""
    kind = type(obj)
    found = contents(obj)
    if kind not in _BUILT_IN:
        found += attributes(obj).values()
        if is_users(kind):
            found.append(kind)
        if nature(kind) == OPAQUE and (hasattr(kind, "__next__") or kind.__module__ == "builtins"):
            # Before Python 3.11 a generator's variables are behind its frame.
            frame = obj.gi_frame if kind is types.GeneratorType else None
            inside = frame.f_locals.values() if frame else gc.get_referents(obj)
            found += [part for part in inside if type(part) is not types.FrameType]
        elif is_one_of(obj, "numpy", "ndarray") and obj.dtype == object:
            found += obj.flat
    return found


def walk(
    roots: Iterable[Any],
    depth: float = float("inf"),
    stop: Callable[[Any], bool] | None = None,
    passed: Iterable[int] = (),
) -> Iterator[Any]:
    """Yield each object within ``depth`` steps of the roots that is not FIXED, breadth first.

    Those for which ``stop`` is true are not entered. Those whose id is in ``passed`` are left out.
    """
    seen: dict[int, Any] = dict.fromkeys(passed)
    level = list(roots)
    while level and depth >= 0:
        below: list[Any] = []
        common: list[Any] = []
        for obj in level:
            kind, key = type(obj), id(obj)
            if key in seen or (kind not in COMMON and nature(kind) == FIXED):
                continue
            seen[key] = obj
            yield obj
            if depth and not (stop and stop(obj)):
                if kind in COMMON:
                    common.append(obj)
                else:
                    below += held(obj)
        below = without_atoms(below + members_of(common) if below else members_of(common))
        level, depth = below, depth - 1


def dense_bytes(obj: Any) -> int:
    """Return about the size of an array, tensor or frame, and 0 for anything else."""
    if nature(type(obj)) != OPAQUE:
        return 0
    if is_one_of(obj, "pandas", "DataFrame Series"):
        return int(8 * obj.size)
    if is_one_of(obj, "torch", "Tensor"):
        return int(obj.itemsize * obj.numel())
    return int(obj.nbytes) if is_one_of(obj, "numpy", "ndarray") else 0


def rough_size(values: list[Any]) -> int:
    """Return about how many bytes the values hold, from the first few thousand objects in them."""
    found = itertools.chain(values, itertools.islice(walk(values, 6), 2000))
    return sum(
        sys.getsizeof(o) if type(o).__module__ == "builtins" else dense_bytes(o) for o in found
    )


def is_data(obj: Any) -> bool:
    """Return whether the object itself can be changed, as the user's data can."""
    return nature(type(obj)) != CODE and type(obj) not in (tuple, frozenset)


def is_sealed(obj: Any) -> bool:
    """Return whether a walk through data alone stops at this object."""
    if type(obj) in (types.MethodType, functools.partial):
        return False
    return nature(type(obj)) in (CODE, OPAQUE) or issubclass(type(obj), BaseException)
