"""Keeps identity across the trip: an object that both sides have travels as its address."""

from __future__ import annotations

import copy
import dis
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

from nbpar.transfer.payload import current_unpacker

from . import objects
from .objects import ATOMS, COMMON, FIXED, OPAQUE

#: A root's key, and then for each step in an attribute's name or a member's position.
ObjectPath = tuple[Any, ...]

#: The keys of the roots that are not variables.
DATASET, MEMBERS = "the dataset", "a member of a set"

#: By `Sender` or `Receiver`: how that side finds the object at the end of a route.
finders: weakref.WeakKeyDictionary[Any, Callable[[ObjectPath], Any]] = weakref.WeakKeyDictionary()


class ObjectPaths:
    """The route to each object that some roots hold."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[Any, int | None, Any]] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __bool__(self) -> bool:
        return bool(self._places)

    def add(
        self, key: Hashable, root: Any, *, depth: float = float("inf"), skip: Container[int] = ()
    ) -> ObjectPaths:
        places = self._places
        level: list[tuple[Any, int | None, Any]] = [(root, None, key)]
        while level and depth >= 0:
            below: list[tuple[Any, int | None, Any]] = []
            common = [place[0] for place in level if type(place[0]) in COMMON]
            leaves = COMMON if ATOMS.issuperset(map(type, objects.members_of(common))) else ()
            for place in level:
                obj = place[0]
                if (here := id(obj)) in places or here in skip:
                    continue
                if type(obj) in leaves:
                    places[here] = place
                elif (nature := objects.nature(type(obj))) != FIXED:
                    places[here] = place
                    # A set's order differs between processes.
                    if nature != OPAQUE and not isinstance(obj, (set, frozenset)):
                        below += _steps_into(obj)
            level, depth = below, depth - 1
        return self

    @classmethod
    def of_all(cls, tables: Iterable[ObjectPaths]) -> ObjectPaths:
        """An object that several have gets its route in the first."""
        merged = cls()
        for paths in reversed(list(tables)):
            merged._places |= paths._places
        return merged

    def route(self, obj: Any) -> ObjectPath:
        steps: list[Any] = []
        key: int | None = id(obj)
        while key is not None:
            _, key, step = self._places[key]
            steps.append(step)
        return tuple(reversed(steps))


def _steps_into(obj: Any) -> list[tuple[Any, int, Any]]:
    members, named, here = objects.contents(obj), objects.attributes(obj), id(obj)
    if not named and ATOMS.issuperset(map(type, members)):
        return []
    steps = itertools.chain(enumerate(members), named.items())
    return [(part, here, step) for step, part in steps if type(part) not in ATOMS]


def follow(obj: Any, steps: ObjectPath, members: dict[int, tuple[Any, list[Any]]]) -> Any:
    """``members`` remembers the large dicts, which have no quick access by position."""
    for step in steps:
        if isinstance(step, str):
            obj = objects.attributes(obj)[step]
        elif type(obj) in (list, tuple):
            obj = obj[step]
        elif id(obj) in members:
            obj = members[id(obj)][1][step]
        else:
            inside = objects.contents(obj)
            if len(inside) > 200:
                members[id(obj)] = obj, inside
            obj = inside[step]
    return obj


class _Call:
    """Arrives as the value of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> Any:
        return self._reduction


def _find(route: ObjectPath) -> Any:
    return finders[current_unpacker.get().receiver](route)


def base_of(obj: Any) -> Any:
    """The array or tensor that this one is a view of."""
    if type(obj) in objects.loaded("numpy", "ndarray"):
        return obj.base if type(obj.base) is type(obj) and not obj.dtype.hasobject else None
    if type(obj) in objects.loaded("torch", "Tensor") and not obj.requires_grad:
        return obj._base if obj._base is not None and obj._base.dtype == obj.dtype else None
    return None


def _as_view(obj: Any, base: Any, twin: _Call) -> _Call:
    if hasattr(obj, "storage_offset"):
        offset = obj.storage_offset() - base.storage_offset()
        return _Call(_tensor_view, twin, base.stride(), offset, tuple(obj.shape), obj.stride())
    offset = obj.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    layout = obj.shape, obj.strides, obj.dtype, obj.flags.writeable
    return _Call(_array_view, twin, base.strides, offset, *layout)


def _tensor_view(base: Any, laid: Any, offset: int, shape: Any, strides: Any) -> Any:
    base = base.detach() if base.stride() == laid else base.detach().contiguous()
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _array_view(
    base: Any, laid: Any, offset: int, shape: Any, strides: Any, dtype: Any, writeable: bool
) -> Any:
    np = sys.modules["numpy"]
    if base.strides != laid:  # A thin slice travels as a dense copy.
        base = np.ascontiguousarray(base)
    if base.flags.forc:
        view = np.ndarray(shape, dtype, base.ravel("K").view(np.uint8), offset, strides)
    else:
        address = base.__array_interface__["data"][0] + offset
        layout = {"shape": shape, "strides": strides, "typestr": dtype.str, "descr": dtype.descr}
        interface = {**layout, "data": (address, not base.flags.writeable), "version": 3}
        view = np.asarray(types.SimpleNamespace(__array_interface__=interface, base=base))
    if not writeable:
        view.flags.writeable = False
    return view


def _function(code: types.CodeType, cells: list[Any], settings: dict[str, Any]) -> Any:
    closure = tuple(map(types.CellType, cells))
    function = types.FunctionType(code, current_unpacker.get().receiver.namespace, closure=closure)
    for name, value in settings.items():
        setattr(function, name, value)
    return function


def _as_notebooks(function: types.FunctionType, prepare: Callable[[Any], Any]) -> _Call:
    """A function made in an iteration must read the notebook's globals, not a copy."""
    names = "__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    code, settings = function.__code__, {name: getattr(function, name) for name in names}
    steps = dis.get_instructions(code)
    if any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps):
        raise TypeError(f"`{code.co_name}` sets a nonlocal variable")
    return _Call(_function, code, *prepare((cells, settings)))


def detach(
    value: Any,
    tables: Sequence[ObjectPaths],
    inspect: Callable[[Any], Any] | None = None,
    home: dict[str, Any] | None = None,
) -> Any:
    """``value``, or a copy to send in which the objects of ``atlases`` are routes.

    ``inspect`` sees each other function and opaque object, and returns what to send for it.
    Functions whose globals are ``home`` get the receiver's.
    """
    swaps: dict[int, Any] = {}

    def twin(obj: Any) -> _Call | None:
        for paths in tables:
            if id(obj) in paths:
                return _Call(_find, paths.route(obj))
        return None

    kept: dict[int, Any] = {}
    for obj in objects.walk([value], stop=lambda obj: id(obj) in swaps or objects.is_sealed(obj)):
        if not isinstance(obj, type) and (known := twin(obj)):
            swaps[id(obj)] = known
        elif objects.is_sealed(obj):
            kept[id(obj)] = obj
            if inspect and (other := inspect(obj)) is not obj:
                swaps[id(obj)] = other
            elif (base := base_of(obj)) is not None and (known := twin(base)):
                swaps[id(obj)] = _as_view(obj, base, known)
            elif type(obj) is types.FunctionType and obj.__globals__ is home:
                swaps[id(obj)] = _as_notebooks(obj, lambda v: detach(v, tables, inspect, home))
    if not swaps:
        return value
    # Only the containers on the way to a swap are copied.
    for obj in objects.walk([value], stop=lambda obj: id(obj) in swaps or id(obj) in kept):
        if id(obj) not in swaps and id(obj) not in kept:
            parts = objects.held(obj)
            kept.update((id(p), p) for p in parts if objects.nature(type(p)) == FIXED)
    _let_functions_be_swapped()
    return copy.deepcopy(value, kept | swaps)


def _let_functions_be_swapped() -> None:
    """From Python 3.14, `deepcopy` returns a function before it looks in the memo."""
    scope, kinds = vars(copy), {types.FunctionType, types.BuiltinFunctionType}
    if kinds <= scope.get("_atomic_types", set()):
        scope["_deepcopy_dispatch"].update(dict.fromkeys(kinds, lambda function, _: function))
        scope["_atomic_types"] -= kinds
