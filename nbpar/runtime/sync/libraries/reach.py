"""This module reads a library's function, to find the variables that calling it can change.

It follows the names in the function's code into other functions, a few calls deep. It collects each
variable of a module, class or closure that this code assigns, and each mutable one that it reads.
"""

import dis
import functools
import sys
from collections import deque
from contextvars import ContextVar
from importlib.machinery import EXTENSION_SUFFIXES
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from nbpar.transfer.code.code_names import is_users_module, nested
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.objects.type_checks import ATOMS, HEAP_TYPE, CachedFunction, is_code
from . import known
from .paths import (
    SEQUENCES,
    WRAPPERS,
    Access,
    Path,
    home_of,
    is_a,
    is_standard,
    members,
    module_of,
    package_of,
)
from .places import Member
from .verbs import Verb, verb_of, words_in

#: This many calls are followed from a setter and from any other function, in so many functions.
_SETTER_DEPTH, _OTHER_DEPTH, _MOST_FUNCTIONS = 4, 1, 60
#: A function's names are followed through this many attributes.
_NESTING = 4
_STORES = {dis.opmap[name] for name in ("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")}
_ITEM_STORES = {dis.opmap[name] for name in ("STORE_SUBSCR", "DELETE_SUBSCR")}
_MUTATORS = {"add", "append", "clear", "discard", "extend", "insert", "pop", "remove", "update"}
_MUTATORS |= {"set", "setdefault", "setattr"}
_CONSTRUCTORS = "__new__", "__init__", "__post_init__"
#: Python calls these methods without the code naming them.
_IMPLICIT = {*_CONSTRUCTORS, "__enter__", "__call__", "__setitem__", "__setattr__"}
#: A variable with one of these words in its name says that some lazy set-up has been done.
_DONE = {"initialized", "initialised", "inited", "loaded", "started", "ready"}

#: This is the object or class that a method belongs to, and its path.
_Owner = tuple[Any, Path] | None


class _Code(NamedTuple):
    """This is what a function's bytecode shows."""

    names: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()
    mutates: bool = False
    imports: bool = False


@functools.lru_cache(maxsize=2048)
def _read_code(code: CodeType) -> _Code:
    names, stored, opcodes = set[str](), set[str](), set[int]()
    for part in nested(code):
        names.update(part.co_names)
        opcodes.update(own := set(part.co_code[::2]))
        if own & _STORES and code.co_name not in _CONSTRUCTORS:
            stored.update(i.argval for i in dis.get_instructions(part) if i.opcode in _STORES)
    mutates = bool(opcodes & _ITEM_STORES or names & _MUTATORS)
    return _Code(frozenset(names), frozenset(stored), mutates, dis.opmap["IMPORT_NAME"] in opcodes)


class Reach:
    """This is what calling some functions of ``package`` can change."""

    def __init__(self, verb: Verb, package: str) -> None:
        self.variables: dict[Member, None] = {}
        #: By id, these are the objects whose methods are called, which may change in any part.
        self.objects: dict[int, Path] = {}
        #: These variables say that C code has been set up.
        self.native_flags: set[Member] = set()
        #: The code clears these caches.
        self.caches: dict[Path, None] = {}
        #: By id, these are the modules and classes that may get further variables.
        self.holders: dict[int, tuple[Any, Path]] = {}
        #: These are all the names in the code, and those that it assigns outside of constructors.
        self.names: set[str] = set()
        self.stored: set[str] = set()
        #: These are the packages whose setters it calls, or whose variables it assigns.
        self.packages_changed: set[str] = set()
        #: The called function's own code calls these setters, which are written in C.
        self.direct_native_setters: list[Path] = []
        self.calls_native_setter = self.writes = self.computes_names = False
        self._verb = verb
        self._most_depth = _SETTER_DEPTH if verb.changes_state else _OTHER_DEPTH
        self._waiting: deque[tuple[FunctionType, Path, _Owner, int]] = deque()
        self._seen: set[int] = set()
        #: These describe the function that is being read, and the depth of those that it calls.
        self._code, self._package, self._depth, self._uses_native = _Code(), package, 0, False

    def call(self, callee: Any, path: Path, owner: _Owner = None) -> None:
        """Add what a call of the object at ``path`` can change."""
        self._code, self._depth = _Code(), 0
        bound_to = getattr(callee, "__self__", None)
        if bound_to is not None and not is_a(bound_to, ModuleType, type):
            self.objects[id(bound_to)] = path.then(Access.ATTRIBUTE, "__self__")
            self.writes = is_a(bound_to, dict, ContextVar, *SEQUENCES)
        elif not owner and path.steps and is_a(holder := path.parent.follow(), type):
            owner = holder, path.parent
        if not self._queue(callee, path, owner):
            if is_a(callee, type) or not _is_constant(callee):
                self._look_inside(callee, path, _NESTING)
            self.calls_native_setter |= not (self._waiting or self.writes)
        while self._waiting and len(self._seen) - len(self._waiting) < _MOST_FUNCTIONS:
            self._read(*self._waiting.popleft())

    def _queue(self, value: Any, path: Path, owner: _Owner) -> bool:
        """Queue the Python function behind a method or wrapper. Return whether there is one."""
        if type(value) is MethodType:
            owner = value.__self__, path.then(Access.ATTRIBUTE, "__self__")
        is_compiled_wrapper = type(value) is not FunctionType and "__wrapped__" in members(value)
        if name := WRAPPERS.get(type(value), "__wrapped__" * is_compiled_wrapper):
            return self._queue(getattr(value, name), path.then(Access.ATTRIBUTE, name), owner)
        if type(value) is not FunctionType:
            return False
        if self._depth <= self._most_depth and id(value) not in self._seen:
            self._seen.add(id(value))
            self._waiting.append((value, path, owner, self._depth))
        return True

    def _read(self, function: FunctionType, path: Path, owner: _Owner, depth: int) -> None:
        home = str(function.__globals__.get("__name__"))
        if home == "__main__" or known.is_left_alone(Path(home)):
            return
        code = self._code = _read_code(function.__code__)
        self._package, self._uses_native = package_of(home), False
        self.names |= code.names
        self.stored |= code.stored
        self.writes |= code.mutates or bool(code.stored)

        self._depth = depth  # A decorator's wrapper does not count as a call.
        closure = {path.then(Access.CELL, n): (n, v) for n, v in closure_of(function).items()}
        for cell, (name, value) in closure.items():
            self._note(name, value, Member(cell, "value"))
            self._follow(name, value, cell.then(Access.MEMBER, "value"), owner, _NESTING)
        self._depth = depth + (not is_users_module(home))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if is_a(default, type) and (place := home_of(default)):
                self._follow("", default, place, None, _NESTING)
        modules = [home]
        if code.imports:
            parent = function.__globals__.get("__package__")
            modules += [full for name in sorted(code.names) for full in (name, f"{parent}.{name}")]
        for name in modules:
            if is_a(sys.modules.get(name), ModuleType):
                self._look_inside(sys.modules[name], Path(name), _NESTING)
        if owner:
            self._look_inside(*owner, _NESTING)
            if (code.mutates or code.stored) and not is_a(owner[0], type):
                self.objects.setdefault(id(owner[0]), owner[1])
        self._add_computed_names(home)
        if self._uses_native:
            flags = (variable for variable in self.variables if variable.key in code.stored)
            self.native_flags.update(flag for flag in flags if words_in(flag.key) & _DONE)

    def _add_computed_names(self, home: str) -> None:
        """Add every public variable of the holders in which the code sets a computed name."""
        holders = []
        if "globals" in self._code.names and self._code.mutates and home in sys.modules:
            holders.append((sys.modules[home], Path(home)))
        if "setattr" in self._code.names and self._verb.changes_state:
            holders += [held for held in self.holders.values() if is_a(held[0], type)]
        for holder, path in holders:
            self.computes_names = True
            if not is_users_module(path.module):
                self.variables |= {Member(path, n): None for n in members(holder) if n[:1] != "_"}

    def _look_inside(self, obj: Any, path: Path, nesting: int) -> None:
        """Go on to those members of a module, class or instance that the current code names."""
        if not nesting or known.is_left_alone(path, obj):
            return
        names, holders, owner = self._code.names, [(obj, path)], None
        if is_a(obj, ModuleType):
            is_extension = str(members(obj).get("__file__")).endswith(tuple(EXTENSION_SUFFIXES))
            self._uses_native |= is_extension and not is_standard(path.module)
        else:
            # A property usually keeps its value under its own name with an underscore in front.
            private = {
                f"_{name}" for name in names if is_a(getattr(type(obj), name, None), property)
            }
            names, owner = names | private, (obj, path)
            if path.module != "__main__":  # On the user's object, these change only that object.
                names |= _IMPLICIT
            holders = ([] if is_a(obj, type) else holders) + _classes_of(obj, path)
        for holder, place in holders:
            is_global = is_a(holder, ModuleType, type)
            if is_global and not self._is_others_standard(place.module):
                self.holders[id(holder)] = holder, place
            for name in sorted(names.intersection(held := members(holder))):
                if is_global:
                    self._note(name, held[name], Member(place, name))
                if not (name in self._code.stored and type(held[name]) is FunctionType):
                    self._follow(
                        name, held[name], place.then(Access.MEMBER, name), owner, nesting - 1
                    )

    def _is_others_standard(self, module: str) -> bool:
        return is_standard(module) and package_of(module) != self._package

    def _note(self, name: str, value: Any, variable: Member) -> None:
        """Add a variable that the current code names, if that code may change it."""
        code, module = self._code, variable.path.module
        is_cache = is_a(value, CachedFunction) or (
            "cache" in words_in(name) and hasattr(type(value), "clear")
        )
        if is_cache and code.names & {"clear", "cache_clear"}:
            self.caches[variable.path.then(Access.MEMBER, variable.key)] = None
        is_assigned = name in code.stored
        if known.is_left_alone(variable.path, None if is_assigned else value):
            return
        if is_a(value, ModuleType) or is_users_module(module):
            return
        is_own_setter = self._verb.changes_state and package_of(module) == self._package
        may_mutate = (code.mutates or is_own_setter) and not self._is_others_standard(module)
        if is_assigned or (may_mutate and not is_cache and not _is_constant(value)):
            self.variables[variable] = None
        if is_assigned:
            self.packages_changed.add(package_of(module))

    def _follow(self, name: str, value: Any, path: Path, owner: _Owner, nesting: int) -> None:
        """Go on to the code that a value leads to."""
        if is_a(value, ModuleType):
            if sys.modules.get(own_name := members(value).get("__name__")) is value:
                self._look_inside(value, Path(own_name), nesting)
            return
        if type(value) in ATOMS or is_a(value, dict, tuple, frozenset, *SEQUENCES):
            return
        module = path.module if module_of(value) in ("builtins", "None") else module_of(value)
        if self._is_others_standard(module) or known.is_left_alone(Path(module)):
            return
        verb = verb_of(name)
        if is_a(value, type) or not _is_constant(value):
            if not is_code(value) and self._sets_attribute_of(value):
                self._add_foreign_object(value, module)
            self._look_inside(value, path, nesting)
        elif package_of(module) == self._package or verb.changes_state:
            is_python = self._queue(value, path, owner)
            if verb in (Verb.SETS, Verb.REMOVES) and name[:2] != "__" and callable(value):
                if verb is Verb.SETS and not is_python:
                    self.calls_native_setter = True
                    if self._depth == 1 and not self._code.names & known.CARRIED_NAMES:
                        self.direct_native_setters.append(path)
                self.packages_changed.add(package_of(module))

    def _sets_attribute_of(self, obj: Any) -> bool:
        return any(name in members(obj) or hasattr(type(obj), name) for name in self._code.stored)

    def _add_foreign_object(self, obj: Any, module: str) -> None:
        """Add an object of another package, such as ``mp`` in the user's ``mp.dps = 50``."""
        if package_of(module) != self._package and (home := home_of(obj)):
            self.objects[id(obj)] = home
            self.packages_changed.add(package_of(module))


def _is_constant(value: Any) -> bool:
    """Return whether a value is code or cannot change, and so holds no setting."""
    kind = type(value)
    if kind in ATOMS or kind in WRAPPERS or is_code(value) or is_a(value, tuple, frozenset):
        return True
    return hasattr(kind, "__get__") or (callable(value) and not members(value))


def _classes_of(obj: Any, path: Path) -> list[tuple[type, Path]]:
    """Return a class and its bases, or those of an instance, each with its path."""
    kind = obj if is_a(obj, type) else type(obj)
    own = path if kind is obj else path.then(Access.ATTRIBUTE, "__class__")
    found = []
    for at, base in enumerate(kind.__mro__):
        name, module = str(base.__module__), sys.modules.get(str(base.__module__))
        is_others_standard = is_standard(name) and package_of(name) != package_of(path.module)
        if is_others_standard or not base.__flags__ & HEAP_TYPE:  # Nobody can change a C class.
            continue
        if is_a(module, ModuleType) and members(module).get(base.__name__) is base:
            found.append((base, Path(name).then(Access.MEMBER, base.__name__)))
        else:
            found.append((base, own.then(Access.ATTRIBUTE, "__mro__").then(Access.ITEM, at)))
    return found
