"""An object that is a library's global travels by name, so that it stays that library's global.

After ``from mpmath import mp``, a copy of ``mp`` would not be the context that mpmath's own
functions use. `runtime.sync.libraries` registers such objects here, and carries their state.
Sentinels and random generators have no state to carry, so this module finds those by itself.
"""

import pkgutil
import random
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbpar.transfer.objects.members import attributes_of
from nbpar.transfer.objects.type_checks import loaded_classes
from .code_names import is_users_module

#: By id, each known object with the name of its module and its name there.
_homes: dict[int, tuple[Any, str, str]] = {}
#: These are the ids of the types that `by_name_or` serves, and the names of the types it has met.
_kinds: set[int] = set()
_kinds_met: set[tuple[str, str]] = set()
_modules_searched: set[str] = set()


def register(obj: object, module: str, name: str) -> None:
    _homes[id(obj)] = obj, module, name
    _kinds.add(id(type(obj)))


def has_only_identity(kind: Any) -> bool:
    """Return whether a class leaves comparing and pickling its instances to Python."""
    methods = "__eq__", "__reduce__", "__reduce_ex__"
    return all(getattr(kind, name) is getattr(object, name) for name in methods)


def _by_name(obj: object) -> Any:
    """Return the reduction of a known object that is still in its place, or else None."""
    _, module, name = _homes.get(id(obj), (None, "", ""))
    is_there = name and getattr(sys.modules.get(module), name, None) is obj
    return (pkgutil.resolve_name, (f"{module}:{name}",)) if is_there else None


def _globals_of(name: str) -> list[tuple[str, Any]]:
    module: Any = sys.modules.get(name)
    is_library = type(module) is ModuleType and not is_users_module(vars(module).get("__name__"))
    return list(vars(module).items()) if is_library else []


def by_name_or(reducer: Callable[[Any, Any], Any], kind: Any) -> Callable[[Any, Any], Any]:
    """Return a reducer that sends a library's own objects of a type by name, and others as usual."""
    module = str(kind.__module__)
    if (module, kind.__qualname__) not in _kinds_met:
        _kinds_met.add((module, kind.__qualname__))
        if has_only_identity(kind) and kind.__new__ is object.__new__:
            for name, value in _globals_of(module):
                if type(value) is kind and not attributes_of(value):
                    register(value, module, name)
    if id(kind) not in _kinds:
        return reducer
    return lambda pickler, obj: _by_name(obj) or reducer(pickler, obj)


def find_anywhere(obj: object) -> Any:
    """Return the reduction of a bare ``object()`` or a generator that any library has, or None."""
    if len(_modules_searched) != len(sys.modules):
        kinds = {object, random.Random, *loaded_classes("numpy.random", "Generator", "RandomState")}
        wanted, loaded = set(map(id, kinds)), set(sys.modules)
        for module in sorted(loaded - _modules_searched):
            for name, value in _globals_of(module):
                if id(type(value)) in wanted and name[:2] != "__":
                    _homes.setdefault(id(value), (value, module, name))
        _modules_searched.clear()
        _modules_searched.update(loaded)
    return _by_name(obj)
