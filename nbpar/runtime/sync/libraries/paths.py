"""A path leads from a module's name to an object, in the kernel and in a worker alike.

This module also reads and writes what such an object holds, without running the library's code.
"""

import contextlib
import enum
import functools
import importlib
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextvars import ContextVar
from types import CellType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbpar.transfer.objects.members import attributes_of
from nbpar.transfer.objects.type_checks import ATOMS, CachedFunction, is_code


class Missing(enum.Enum):
    """This stands for an attribute or entry that is not there."""

    MISSING = 0


MISSING = Missing.MISSING
#: These containers can be changed, and have elements with no keys.
SEQUENCES = list, set, deque
#: Each of these types wraps a function, which it has under this name. For a property it is the
#: setter, since only that can change anything.
WRAPPERS: dict[type, str] = {
    MethodType: "__func__",
    classmethod: "__func__",
    staticmethod: "__func__",
    property: "fset",
    functools.partial: "func",
    CachedFunction: "__wrapped__",
}


class Access(enum.Enum):
    """This is a way from one object to the next."""

    #: These are as the user writes them: ``x.name``, ``x[key]`` and ``x()``.
    ATTRIBUTE, ITEM, CALL = range(3)
    #: These run no code: an entry of `members`, and a cell of a function's closure.
    MEMBER, CELL = 3, 4


Steps = tuple[tuple[Access, Any], ...]


class Path(NamedTuple):
    """This is the name of a module, and the steps from there."""

    module: str
    steps: Steps = ()

    def then(self, step: Access, key: Any) -> "Path":
        return Path(self.module, (*self.steps, (step, key)))

    @property
    def parent(self) -> "Path":
        return Path(self.module, self.steps[:-1])

    def follow(self) -> Any:
        found: Any = sys.modules.get(self.module) or importlib.import_module(self.module)
        for step, key in self.steps:
            found = take_step(found, step, key)
        return found


def take_step(obj: Any, step: Access, key: Any) -> Any:
    if step is Access.ATTRIBUTE:
        return getattr(obj, key)
    if step is Access.ITEM:
        return obj[key]
    if step is Access.CALL:
        return obj()
    if step is Access.CELL:
        return obj.__closure__[obj.__code__.co_freevars.index(key)]
    return members(obj)[key]


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


def module_of(obj: Any) -> str:
    """Return a module's name, or that of the module that defines a function, class or instance."""
    if is_a(obj, ModuleType):
        return str(members(obj).get("__name__"))
    is_function = is_code(obj) or (callable(obj) and hasattr(type(obj), "__get__"))
    return str(getattr(obj if is_function else type(obj), "__module__", None))


def is_standard(module: str) -> bool:
    return package_of(module) in sys.stdlib_module_names


def is_a(obj: object, *kinds: type) -> bool:
    """Do as `isinstance` does, but never ask the object for its class, which may run its code."""
    return issubclass(type(obj), kinds)


def members(obj: Any) -> Any:
    """Return a mapping of a dict's entries, or of any other object's attributes."""
    if is_a(obj, dict):
        return obj if type(obj) is dict else dict(dict.items(obj))
    if is_a(obj, type):
        return vars(obj)
    if is_a(obj, ModuleType):
        return object.__getattribute__(obj, "__dict__")
    if is_a(obj, threading.local):
        return threading.local.__getattribute__(obj, "__dict__")
    if type(obj) is ContextVar:
        with contextlib.suppress(LookupError):
            return {"value": obj.get()}
    if type(obj) is CellType:
        with contextlib.suppress(ValueError):
            return {"value": obj.cell_contents}
    return attributes_of(obj)


def store(holder: Any, key: Any, value: Any) -> None:
    """Make ``value`` one of the `members` of ``holder``. `MISSING` removes that member."""
    if type(holder) is ContextVar:
        holder.set(None if value is MISSING else value)  # A variable cannot be made unset again.
    elif type(holder) is CellType:
        holder.cell_contents = value
    elif is_a(holder, dict, ModuleType, threading.local):
        entries = holder if is_a(holder, dict) else members(holder)
        if value is MISSING:
            entries.pop(key, None)
        else:
            entries[key] = value
    else:
        base: Any = type if is_a(holder, type) else object
        if value is not MISSING:
            base.__setattr__(holder, key, value)
        elif key in members(holder):
            base.__delattr__(holder, key)


def home_of(obj: Any, modules: Iterable[str] = ()) -> Path | None:
    """Return the path of a module, or of a module's global. ``modules`` are tried first."""
    if is_a(obj, ModuleType):
        name = members(obj).get("__name__")
        return Path(name) if sys.modules.get(name) is obj else None
    if type(obj) in ATOMS:
        return None
    parts = module_of(obj.__self__ if is_a(obj, MethodType) else obj).split(".")
    for module in (*modules, *(".".join(parts[:end]) for end in range(1, len(parts) + 1))):
        if module != "__main__" and is_a(sys.modules.get(module), ModuleType):
            for name, value in list(members(sys.modules[module]).items()):
                if value is obj:
                    return Path(module).then(Access.ATTRIBUTE, name)
    return None
