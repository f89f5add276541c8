"""An object that is a library's global travels by name, so that it stays that library's global.

After ``from mpmath import mp``, a copy of ``mp`` would not be the context that mpmath's own
functions use. `runtime.sync.libraries` registers such objects here, and carries their state.
"""

import importlib
import sys
from collections.abc import Callable
from typing import Any

#: By id, each registered object with the name of its module and its name there.
_homes: dict[int, tuple[Any, str, str]] = {}
_kinds: set[int] = set()


def register(obj: object, module: str, name: str) -> None:
    _homes[id(obj)] = obj, module, name
    _kinds.add(id(type(obj)))


def _reduce_by_name(obj: object) -> Any:
    """Return the reduction of a registered object that is still in its place, or else None."""
    _, module, name = _homes.get(id(obj), (None, "", ""))
    is_there = name and getattr(sys.modules.get(module), name, None) is obj
    return (find, (module, name)) if is_there else None


def by_name_or(reducer: Callable[[Any, Any], Any], kind: type) -> Callable[[Any, Any], Any]:
    """Return a reducer that sends the registered objects of a type by name, and others as usual."""
    if id(kind) not in _kinds:
        return reducer
    return lambda pickler, obj: _reduce_by_name(obj) or reducer(pickler, obj)


def find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
