"""This module finds what must travel with an imported module.

A worker imports each module afresh. It then lacks the submodules that the notebook imported, and
the attributes that the notebook set on the user's own modules and classes.
"""

from __future__ import annotations

import contextlib
import enum
import importlib
import os
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nbpar.adapters.cloudpickle_internals import is_importable
from .code_names import names_in, users_file
from .variables import Variable

_SETTINGS = (bool, int, float, complex, str, bytes, type(None), tuple, list, dict, set, os.PathLike)


def calls_hash(code: CodeType) -> bool:
    """Return whether code reads `hash`, other than to put objects in sets and dicts."""
    return "hash" in names_in(code).reads and code.co_name != "__hash__"


class Submodule:
    """This has the receiver import a submodule, since sending ``a`` does not bring ``a.b``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __reduce__(self) -> Any:
        return _import_if_possible, (self.name,)


def _import_if_possible(name: str) -> None:
    with contextlib.suppress(ImportError):  # The name may match by chance.
        importlib.import_module(name)


class ReachedModules:
    """This lists the modules in a pickle, and the names that its code may look up in them."""

    def __init__(self) -> None:
        #: The notebook's code has the `direct` names. `mentioned` adds those in the user's modules.
        self.direct: set[str] = set()
        self.mentioned: set[str] = set()
        self.holders: dict[int, Any] = {}
        #: These are the names of the user's modules whose code may run.
        self.users: set[str] = set()
        #: These are the names of those whose code calls `hash`.
        self.hashing: set[str] = set()
        self._done: set[tuple[int, str]] = set()
        self._walked: set[int] = set()
        self._found: list[Variable] = []
        self._defaults: set[int] = set()

    def snapshot(self) -> ReachedModules:
        copy = ReachedModules()
        vars(copy).update((name, value.copy()) for name, value in vars(self).items())
        return copy

    def add_names(self, names: frozenset[str], *, direct: bool) -> None:
        for name in names - self.mentioned:
            if users_file(module := sys.modules.get(name)):  # A function may import it.
                self.add_module(module)
        self.mentioned |= names
        if direct:
            self.direct |= names

    def add_module(self, module: Any) -> None:
        self.holders[id(module)] = module
        if users_file(module):
            self.users.add(module.__name__)

    def add_importable(self, obj: Any) -> None:
        """Follow a function or class that travels by name, if it is the user's."""
        if id(obj) in self._walked or not users_file(sys.modules.get(obj.__module__)):
            return
        self._walked.add(id(obj))
        self.users.add(obj.__module__)
        if not isinstance(obj, type):
            self._walk(obj)
            return
        if not issubclass(obj, enum.Enum):
            self.holders[id(obj)] = obj
        for base in obj.__mro__[1:]:
            self.add_importable(base)
        for member in vars(obj).values():
            if isinstance(member, (staticmethod, classmethod)):
                member = member.__func__
            self._walk(member.fget if isinstance(member, property) else member)

    def _walk(self, function: Any) -> None:
        for _ in range(20):  # Look through decorators.
            if isinstance(function, FunctionType):
                module = sys.modules.get(function.__globals__.get("__name__", ""))
                if users_file(module) and vars(module) is function.__globals__:
                    self._walk_code(function, module)
            function = getattr(function, "__dict__", {}).get("__wrapped__")
            if function is None:
                return

    def _walk_code(self, function: FunctionType, module: Any) -> None:
        names = names_in(function.__code__)
        self.add_names(names.mentioned, direct=False)
        if calls_hash(function.__code__):
            self.hashing.add(module.__name__)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._defaults.update(id(value) for value in defaults if not isinstance(value, _SETTINGS))
        self._found += [v for name in names.reads for v in self._attribute(module, name, False)]

    def pending(self) -> list[Variable | Submodule]:
        """Return the attributes and submodules that have been reached since the last call."""
        found: list[Variable | Submodule] = []
        for holder in list(self.holders.values()):
            own = isinstance(holder, type) or users_file(holder)
            for name in sorted(self.mentioned & vars(holder).keys()):
                value = vars(holder)[name]
                if issubclass(type(value), ModuleType) and id(value) not in self.holders:
                    self.add_module(value)
                    if sys.modules.get(path := f"{holder.__name__}.{name}") is value:
                        found.append(Submodule(path))
                    else:
                        found.append(Submodule(holder.__name__))  # This only forces another pass.
                if own:
                    self._found += self._attribute(holder, name, name in self.direct)
        # A default argument is often compared by identity, which a copy would break.
        found += [v for v in self._found if id(v.value) not in self._defaults]
        self._found = []
        return found

    def _attribute(self, holder: Any, name: str, direct: bool) -> Iterator[Variable]:
        if (id(holder), name) in self._done or name not in vars(holder) or name.startswith("__"):
            return
        self._done.add((id(holder), name))
        value = vars(holder)[name]
        if type(value) is object:
            return
        if isinstance(holder, type):
            patched = isinstance(value, FunctionType) and value.__module__ == "__main__"
            if not (patched or isinstance(value, _SETTINGS)) or not is_importable(holder):
                return
        yield Variable(f"{holder.__name__}.{name}", value, holder, name, True, direct)
