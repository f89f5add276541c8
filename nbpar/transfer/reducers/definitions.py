"""These reducers send by value the functions and classes that no module can supply.

cloudpickle's own function reducer copies the globals into each pickle. This one binds them in the
worker's one namespace, so that a global that one function sets is seen by the others.
"""

import builtins
import contextlib
import weakref
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

from nbpar.adapters import cloudpickle_internals, torch_internals
from nbpar.transfer.code import class_ids
from nbpar.transfer.code.variables import Variable
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.payload import current_unpacker
from .base import BasePickler

_NAMES = "__name__", "__qualname__", "__module__"
_ATTRIBUTES = *_NAMES, "__doc__", "__defaults__", "__kwdefaults__"
#: A hook is a method that runs when a class is made, as its owner and its name.
Hook = tuple[type, str]
#: These are the names of the attributes that each class was last given.
_filled: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()


class _EmptyCell:
    def __reduce__(self) -> Any:
        return _make_cell, ()


def _make_cell() -> CellType:
    return CellType()


def reduce_function(pickler: BasePickler, function: FunctionType) -> Any:
    code, cells = function.__code__, function.__closure__ or ()
    home, variables = pickler.globals_of(code, function.__globals__)
    # Functions that share a cell (`nonlocal`) share its stand-in too.
    closure = tuple(pickler.notes.setdefault(("cell", id(cell)), _EmptyCell()) for cell in cells)
    contents = closure_of(function)
    if function.__globals__.get("__name__") == "__main__":
        contents = {n: v if n == "__class__" else Variable(n, v) for n, v in contents.items()}
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    with contextlib.suppress(NameError):  # Python 3.14 evaluates annotations on access.
        attributes["__annotations__"] = function.__annotations__
    state = variables, contents, attributes, vars(function)
    return _make_function, (code, home, closure), state, None, None, _fill_function


def _make_function(code: CodeType, home: dict[str, Any], closure: Any) -> FunctionType:
    home.setdefault("__builtins__", builtins)
    return FunctionType(code, home, closure=closure or None)


def _fill_function(function: Any, state: Any) -> None:
    _, contents, attributes, extras = state
    for name, value in contents.items():
        function.__closure__[function.__code__.co_freevars.index(name)].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(extras)
    if extras:
        torch_internals.restore_script_mark(function)


def reduce_class(kind: type, *, fresh: bool) -> Any:
    """Send a class by value. Unless it must be ``fresh``, one that this process's starter sent goes
    back by its id."""
    name = class_ids.id_of(kind)
    if not fresh and class_ids.is_copy(kind):
        return class_ids.require, (name, kind.__qualname__)
    make, args, contents = cloudpickle_internals.split_class(kind)
    return make_class, (name, make, args, users_hooks(kind)), contents, None, None, fill_class


def known_class(name: str) -> Any:
    """Return the class with this id, or None if this process does not have it yet."""
    unpacker = current_unpacker.get()
    kind = class_ids.class_with_id(name)
    if kind is not None and not unpacker.receiver.updates_classes:
        mark_complete(kind)
    return kind


def mark_complete(kind: type) -> None:
    """Have the rest of this payload leave a class's attributes alone."""
    current_unpacker.get().rebuilt["complete", id(kind)] = True


def is_complete(kind: type) -> bool:
    return ("complete", id(kind)) in current_unpacker.get().rebuilt


def register(name: str, made: Any) -> Any:
    class_ids.register_class(name, made, copy=current_unpacker.get().receiver.from_starter)
    return made


def make_class(name: str, make: Any, args: Any, hooks: list[Hook]) -> Any:
    """Return the class with this id. If it is new here, it is empty until `fill_class` runs."""
    if (kind := known_class(name)) is not None:
        return kind
    with hooks_removed(hooks):
        return register(name, make(*args))


def creation_hooks(kind: type) -> list[Hook]:
    """Return the methods that ran when a class was made."""
    hooks = [(k, name) for k in type(kind).__mro__ for name in ("__new__", "__init__")]
    hooks += [(k, "__init_subclass__") for k in kind.__mro__[1:]]
    return [(owner, name) for owner, name in hooks if name in vars(owner)]


def users_hooks(kind: type) -> list[Hook]:
    return [hook for hook in creation_hooks(kind) if hook[0].__module__ == "__main__"]


@contextlib.contextmanager
def hooks_removed(hooks: list[Hook]) -> Iterator[None]:
    """Hide the user's class-creation hooks. They have run once, and their effects are sent."""
    removed = {(kind, name): vars(kind)[name] for kind, name in hooks if name in vars(kind)}
    try:
        for kind, name in removed:
            type.__delattr__(kind, name)
        yield
    finally:
        for (kind, name), hook in removed.items():
            type.__setattr__(kind, name, hook)


def fill_class(kind: Any, contents: Any) -> None:
    if is_complete(kind):
        return
    members = cloudpickle_internals.members_in(contents)
    # A worker keeps a class for as long as a pinned or kept object needs it, and it is filled again.
    for name in _filled.get(kind, set()) & vars(kind).keys() - members.keys():
        type.__delattr__(kind, name)
    for name, new in members.items() if kind in _filled else ():
        _keep_code(vars(kind).get(name), new)
    _filled[kind] = set(members)
    cloudpickle_internals.fill_class(kind, contents)


def _keep_code(old: Any, new: Any) -> None:
    """Give an unchanged method its earlier code object, by which torch finds what it has compiled."""
    if type(old) is type(new) is FunctionType:
        before, now = old.__code__, new.__code__
        if before == now and before.co_filename == now.co_filename:
            new.__code__ = before
