"""A place is somewhere in a library that holds a value, and that any process can find."""

import contextlib
import functools
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple

from .paths import MISSING, Access, Path, is_a, members, store

Undo = Callable[[], object]


class Member(NamedTuple):
    """This is a variable that a library's own code uses. It is read and written directly."""

    path: Path
    key: str

    def reader(self) -> Callable[[], Any]:
        holder, key = self.path.follow(), self.key
        if is_a(holder, type, ModuleType):
            return functools.partial(members(holder).get, key, MISSING)
        return lambda: members(holder).get(key, MISSING)

    def write(self, value: Any) -> Undo:
        return replace_member(self.path.follow(), self.key, value)


class Assigned(NamedTuple):
    """This is an attribute or item that the user assigned. It may be a property, with a setter."""

    path: Path

    def reader(self) -> Callable[[], Any]:
        return self._read

    def _read(self) -> Any:
        holder, (step, key) = self.path.parent.follow(), self.path.steps[-1]
        if is_a(holder, dict if step is Access.ITEM else type) and key in (held := members(holder)):
            return held[key]
        with contextlib.suppress(AttributeError, LookupError):
            if step is Access.ATTRIBUTE:
                return getattr(holder, key)
            return MISSING if is_a(holder, dict) else holder[key]
        return MISSING

    def write(self, value: Any) -> Undo:
        holder, (step, key), old = self.path.parent.follow(), self.path.steps[-1], self._read()
        is_item = step is Access.ITEM
        was_inherited = not is_item and is_a(holder, type) and key not in members(holder)
        if value is not MISSING:
            holder.__setitem__(key, value) if is_item else setattr(holder, key, value)
        elif old is not MISSING:
            holder.__delitem__(key) if is_item else delattr(holder, key)
        if was_inherited and key in members(holder):
            return functools.partial(delattr, holder, key)
        return functools.partial(self.write, old)


class Accessors(NamedTuple):
    """This is a setting in C that has a function to get it, and one at ``path`` to set it."""

    path: Path
    getter: Path

    def reader(self) -> Callable[[], Any]:
        return self.getter.follow()  # type: ignore[no-any-return]

    def write(self, value: Any) -> Undo:
        old = self.reader()()
        self.path.follow()(value)
        return functools.partial(self.write, old)


def accessors_of(setter: Path) -> Accessors | None:
    """Return the place that a C function ``set_x`` sets, if its module also has a ``get_x()``."""
    if len(setter.steps) != 1 or not is_a(setter.follow(), BuiltinFunctionType):
        return None
    name = str(setter.steps[0][1])
    if not name.startswith("set") or f"g{name[1:]}" not in members(setter.parent.follow()):
        return None
    getter = setter.parent.then(Access.ATTRIBUTE, f"g{name[1:]}")
    try:
        getter.follow()()
    except TypeError:  # This getter needs an argument.
        return None
    return Accessors(setter, getter)


class Whole(NamedTuple):
    """This is an object that can only be changed in place, since others may hold it too."""

    path: Path

    def reader(self) -> Callable[[], Any]:
        return self.path.follow

    def write(self, value: Any) -> Undo:
        held = self.path.follow()
        old = held.copy()  # This is a container that was too large to describe.
        held.clear()
        (held.update if is_a(held, dict, set) else held.extend)(value)
        return functools.partial(self.write, old)


Place = Member | Assigned | Accessors | Whole


def replace_member(holder: Any, key: Any, value: Any) -> Undo:
    old = (
        dict.get(holder, key, MISSING) if is_a(holder, dict) else members(holder).get(key, MISSING)
    )
    store(holder, key, value)
    return functools.partial(store, holder, key, old)
