"""This module makes a captured set iterate in a worker as it does in the notebook.

A set's order follows from its members' hashes, so no plain set can be given another. The worker
gets an instance of a subclass instead, which remembers the order until it is changed. It prints and
pickles as a plain set. The pickler offers no hook for sets, so they are found by a `Search` of each
variable, and replaced once the variable has been rebuilt.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from nbpar.transfer.objects.members import attributes_of
from nbpar.transfer.objects.search import Attribute, Find
from nbpar.transfer.payload import current_unpacker

_NUMBERS = frozenset({int, float, bool})
_CHANGES = (
    *("add", "clear", "discard", "remove", "update", "__init__"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
    *("__iand__", "__ior__", "__isub__", "__ixor__"),
)


def _ordered_class(base: Any) -> tuple[Any, Any]:
    """Return a subclass of set or frozenset, and the descriptor of its order."""

    def __iter__(self: Any) -> Any:
        members = order.__get__(self)
        return base.__iter__(self) if members is None else reversed(members)

    def __repr__(self: Any) -> str:
        text = "{" + ", ".join(map(repr, self)) + "}" if self else ""
        return text if text and base is set else f"{base.__name__}({text})"

    def __reduce_ex__(self: Any, _: int) -> Any:
        return base, (list(self),)

    def __new__(cls: Any, members: Any = ()) -> Any:
        order.__set__(made := base.__new__(cls, members), None)
        return made

    def pop(self: Any) -> Any:
        if not (members := order.__get__(self)):
            return base.pop(self)
        base.remove(self, members[-1])
        return members.pop()

    def changing(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any) -> Any:
            size, result = len(self), getattr(base, name)(self, *args)
            members = order.__get__(self)
            if members and len(self) == size - 1 and name in ("discard", "remove"):
                order.__set__(self, _without(members, args[0]))
            elif len(self) != size or name not in ("add", "discard", "update"):
                order.__set__(self, None)
            return result

        return method

    body: dict[str, Any] = {f.__name__: f for f in (__iter__, __repr__, __reduce_ex__, __new__)}
    if base is set:
        body |= {"pop": pop, **{name: changing(name) for name in _CHANGES}}
    kind = type(base.__name__, (base,), {**body, "__slots__": ("order",), "__module__": "builtins"})
    # The order is kept backwards, for `pop`. It is hidden, so that the set has no attributes.
    order = vars(kind)["order"]
    delattr(kind, "order")
    return kind, order


def _without(members: list[Any], member: Any) -> list[Any] | None:
    """Return an order without one member, or None if that would take long for each removal."""
    return [m for m in members if not (m is member or m == member)] if len(members) < 1000 else None


_CLASSES = {base: _ordered_class(base) for base in (set, frozenset)}
_SETS = {set, frozenset, *(kind for kind, _ in _CLASSES.values())}


def needs_order(value: Any) -> bool:
    """Return whether a value is a set whose order depends on the process."""
    return type(value) in _SETS and len(value) > 1 and not _NUMBERS.issuperset(map(type, value))


class InOrder:
    """This is unpickled as ``value``, with the sets that were ``found`` in it in their order."""

    def __init__(self, value: Any, found: Sequence[Find]) -> None:
        self._value, self._found = value, found

    def __reduce__(self) -> Any:
        sets = [
            ([tuple(s) if type(s) is Attribute else [s] for s in steps], id(part), list(part))
            for steps, part in self._found
        ]
        if self._found[0][0]:
            return _put_in_order, (self._value, sets)
        return _ordered, (isinstance(self._value, set), *sets[0][1:])


def _ordered(mutable: bool, key: int, members: list[Any]) -> Any:
    if not current_unpacker.get().receiver.from_starter:
        return set(members) if mutable else frozenset(members)
    rebuilt = current_unpacker.get().rebuilt
    if ("set", key) not in rebuilt:
        kind, order = _CLASSES[set if mutable else frozenset]
        made = rebuilt["set", key] = kind(members)
        members.reverse()
        order.__set__(made, members)
    return rebuilt["set", key]


def _put_in_order(value: Any, sets: list[tuple[list[Any], int, list[Any]]]) -> Any:
    if not current_unpacker.get().receiver.from_starter:
        return value  # It may be a class of this process's own, which must stay as it is.
    for steps, key, members in sets:
        # An object's own pickling methods may have left the set out, or put it elsewhere.
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            value = _replace(value, steps, key, members)
    return value


def _replace(value: Any, steps: list[Any], key: int, members: list[Any]) -> Any:
    """Return the value with an ordered set in it. A step is ``(name,)`` or ``[key]``."""
    if not steps:
        is_same = type(value) in (set, frozenset) and value == set(members)
        return _ordered(type(value) is set, key, members) if is_same else value
    [step], kind = steps[0], type(value)
    if type(steps[0]) is list:
        part = (
            dict.__getitem__(value, step)
            if issubclass(kind, dict) and step in value
            else value[step]
        )
    elif kind is functools.partial or issubclass(kind, type):
        part = getattr(value, step)
    else:
        part = attributes_of(value)[step]
    if (new := _replace(part, steps[1:], key, members)) is part:
        return value
    if issubclass(kind, tuple):
        return tuple.__new__(kind, (*value[:step], new, *value[step + 1 :]))
    if type(steps[0]) is list:
        (dict if issubclass(kind, dict) else list).__setitem__(value, step, new)
    elif kind is functools.partial:
        value.__setstate__((value.func, new, value.keywords, vars(value)))
    else:
        (type if issubclass(kind, type) else object).__setattr__(value, step, new)
    return value
