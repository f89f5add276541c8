"""This module keeps an object's identity between the kernel and a worker.

After ``best = models[k]``, the notebook must hold its own model, and not a copy of a worker's copy.
So an object that both sides have travels as a *reference*: the path to it from a variable or an
item, which the other side follows. A view travels as a reference to its base, and a layout.
"""

from __future__ import annotations

import copy
import dis
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

from nbpar.adapters import stdlib_internals, torch_internals
from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.payload import current_unpacker
from . import objects
from .objects import COMMON, FIXED, OPAQUE

#: A path is a root's key, and then an attribute's name or a member's position for each step.
ObjectPath = tuple[Any, ...]
#: A place is an object, the id of its parent, and the step from there.
_Place = tuple[Any, int | None, Any]

#: These are the keys of the roots that are not variables. `LOG` is paired with an index, and
#: `COPY` with the name of a variable that each worker has a copy of.
DATASET, MEMBERS, LOG, COPY = "the dataset", "a member of a set", "log", "copy"

#: This gives, by `Sender` or `Receiver`, the function with which that side follows a path.
finders: weakref.WeakKeyDictionary[Any, Callable[[ObjectPath], Any]] = weakref.WeakKeyDictionary()


class ObjectPaths:
    """This knows a path to each object that some roots hold. It is keyed by id."""

    def __init__(self) -> None:
        self._places: dict[int, _Place] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def __bool__(self) -> bool:
        return bool(self._places)

    def objects(self) -> list[Any]:
        return [place[0] for place in self._places.values()]

    def add(
        self,
        key: Hashable,
        root: Any,
        *,
        depth: float = float("inf"),
        skip: Container[int] = (),
        follows: Callable[[Any, Any, Any], bool] | None = None,
    ) -> ObjectPaths:
        """Add what the root holds. ``follows`` chooses among the steps from an object to a part."""
        places = self._places
        level: list[_Place] = [(root, None, key)]
        while level and depth >= 0:
            below: list[_Place] = []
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
                        steps = _steps_into(obj)
                        below += (
                            [s for s in steps if follows(obj, s[2], s[0])] if follows else steps
                        )
            level, depth = below, depth - 1
        return self

    @classmethod
    def of_all(cls, tables: Iterable[ObjectPaths]) -> ObjectPaths:
        """Merge tables. An object that is in several gets its path from the first."""
        merged = cls()
        for paths in reversed(list(tables)):
            merged._places |= paths._places
        return merged

    def path_to(self, obj: Any) -> ObjectPath:
        steps: list[Any] = []
        key: int | None = id(obj)
        while key is not None:
            _, key, step = self._places[key]
            steps.append(step)
        return tuple(reversed(steps))


def _steps_into(obj: Any) -> list[_Place]:
    members, named, here = objects.contents(obj), objects.attributes(obj), id(obj)
    if not named and ATOMS.issuperset(map(type, members)):
        return []
    steps = itertools.chain(enumerate(members), named.items())
    return [(part, here, step) for step, part in steps if type(part) not in ATOMS]


def follow(obj: Any, steps: ObjectPath, members: dict[int, tuple[Any, list[Any]]]) -> Any:
    """Follow a path. ``members`` caches the large dicts, which have no quick access by position."""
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
    """This is unpickled as the result of a call."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._reduction = function, args

    def __reduce__(self) -> Any:
        return self._reduction


def _find(path: ObjectPath) -> Any:
    return finders[current_unpacker.get().receiver](path)


def base_of(obj: Any) -> Any:
    """Return the array or tensor that this one is a view of, if any."""
    if type(obj) in objects.loaded("numpy", "ndarray"):
        return obj.base if type(obj.base) is type(obj) and not obj.dtype.hasobject else None
    if type(obj) in objects.loaded("torch", "Tensor") and not obj.requires_grad:
        base = torch_internals.view_base(obj)
        return base if base is not None and base.dtype == obj.dtype else None
    return None


def as_view(obj: Any, base: Any, ref: Any) -> _Call:
    """Return what is unpickled as the same view of the object that ``ref`` is unpickled as."""
    if hasattr(obj, "storage_offset"):
        offset = obj.storage_offset() - base.storage_offset()
        return _Call(_tensor_view, ref, base.stride(), offset, tuple(obj.shape), obj.stride())
    offset = obj.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    layout = obj.shape, obj.strides, obj.dtype, obj.flags.writeable
    return _Call(_array_view, ref, base.strides, offset, *layout)


def _tensor_view(base: Any, sent_strides: Any, offset: int, shape: Any, strides: Any) -> Any:
    base = base.detach() if base.stride() == sent_strides else base.detach().contiguous()
    return base.as_strided(shape, strides, base.storage_offset() + offset)


def _array_view(base: Any, sent_strides: Any, offset: int, *layout: Any) -> Any:
    np, (shape, strides, dtype, writeable) = sys.modules["numpy"], layout
    if base.strides != sent_strides:  # A thin slice travels as a dense copy.
        base = np.ascontiguousarray(base)
    if base.flags.forc:
        view = np.ndarray(shape, dtype, base.ravel("K").view(np.uint8), offset, strides)
    else:
        address = base.__array_interface__["data"][0] + offset
        fields = {"shape": shape, "strides": strides, "typestr": dtype.str, "descr": dtype.descr}
        interface = {**fields, "data": (address, not base.flags.writeable), "version": 3}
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


def _with_receivers_globals(function: types.FunctionType, prepare: Callable[[Any], Any]) -> _Call:
    """Pack an iteration's function so that it will read the notebook's globals, not a copy."""
    names = "__name__", "__qualname__", "__doc__", "__defaults__", "__kwdefaults__", "__dict__"
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    code, settings = function.__code__, {name: getattr(function, name) for name in names}
    steps = dis.get_instructions(code)
    if any(step.opname == "STORE_DEREF" and step.argval in code.co_freevars for step in steps):
        raise TypeError(f"`{code.co_name}` sets a nonlocal variable")
    return _Call(_function, code, *prepare((cells, settings)))


def with_refs(
    value: Any,
    tables: Sequence[ObjectPaths],
    inspect: Callable[[Any], Any] | None = None,
    home: dict[str, Any] | None = None,
) -> Any:
    """Return the value, or a copy to send in which the objects of ``tables`` are references.

    ``inspect`` sees each other function and opaque object, and returns what to send for it.
    Functions whose globals are ``home`` get the receiver's.
    """
    swaps: dict[int, Any] = {}

    def ref_to(obj: Any) -> _Call | None:
        for paths in tables:
            if id(obj) in paths:
                return _Call(_find, paths.path_to(obj))
        return None

    kept: dict[int, Any] = {}
    for obj in objects.walk([value], stop=lambda obj: id(obj) in swaps or objects.is_sealed(obj)):
        if not isinstance(obj, type) and (known := ref_to(obj)):
            swaps[id(obj)] = known
        elif objects.is_sealed(obj):
            kept[id(obj)] = obj
            if inspect and (other := inspect(obj)) is not obj:
                swaps[id(obj)] = other
            elif (base := base_of(obj)) is not None and (known := ref_to(base)):
                swaps[id(obj)] = as_view(obj, base, known)
            elif type(obj) is types.FunctionType and obj.__globals__ is home:
                prepare = functools.partial(with_refs, tables=tables, inspect=inspect, home=home)
                swaps[id(obj)] = _with_receivers_globals(obj, prepare)
    if not swaps:
        return value
    # Only the containers on the way to a swap are copied.
    for obj in objects.walk([value], stop=lambda obj: id(obj) in swaps or id(obj) in kept):
        if id(obj) not in swaps and id(obj) not in kept:
            parts = objects.held(obj)
            kept.update((id(p), p) for p in parts if objects.nature(type(p)) == FIXED)
    stdlib_internals.let_deepcopy_swap_functions()
    return copy.deepcopy(value, kept | swaps)
