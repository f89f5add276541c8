"""An object that is a library's global travels by name, so that it stays that library's global.

After ``from mpmath import mp``, a copy of ``mp`` would not be the context that mpmath's own
functions use. `runtime.libraries` registers such objects here, and carries their state.
"""

import importlib
from collections.abc import Callable
from typing import Any

#: By id, each registered object with the name of its module and its name there.
_homes: dict[int, tuple[Any, str, str]] = {}
_kinds: set[int] = set()


def register(obj: object, module: str, name: str) -> None:
    _homes[id(obj)] = obj, module, name
    _kinds.add(id(type(obj)))


def by_name_or(reducer: Callable[[Any, Any], Any], kind: type) -> Callable[[Any, Any], Any]:
    """Return a reducer that sends the registered objects of a type by name, and others as usual."""
    if id(kind) not in _kinds:
        return reducer

    def reduce(pickler: Any, obj: Any) -> Any:
        if (home := _homes.get(id(obj))) and _find(*home[1:]) is obj:
            return _find, home[1:]
        return reducer(pickler, obj)

    return reduce


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)
