"""This module keeps identity in a pool's worker, which holds on to its globals between calls.

Each call brings new copies of the globals, and the worker keeps its old copy of one that the
notebook has not changed. The call's arguments then hold the new copies of that global's objects,
where they must hold the old ones. Since the two copies of the global pickled alike, their objects
pair up in the order in which a pickler meets them.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from nbpar.transfer.objects.members import attributes_of
from nbpar.transfer.objects.numbering import TableIndex
from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers.base import Discard, Reducer
from .outgoing import CapturedObjects, Numbering

Key = TypeVar("Key")

#: Only this many bytes of a value's pickle are searched, because each call may search again.
_SEARCHED_BYTES = 1 << 20


class _ShortSink(Discard):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > _SEARCHED_BYTES:
            raise OverflowError


class _ListingPickler(Pickler):
    def __init__(self) -> None:
        super().__init__(_ShortSink())
        self.numbering = Numbering(CapturedObjects(), frozen=True)

    def choose(self, kind: type) -> Reducer:
        if issubclass(kind, (type, FunctionType, ModuleType)):
            # The globals that code reads are not its parts. `int` is pickled by name, as usual.
            return lambda _, code: NotImplemented if code is int else (int, ())
        return self.numbering.wrap(super().choose(kind), kind)


def numbered_in(value: Any) -> list[Any]:
    """Return the objects in a value that compare by identity, in the order of its pickle."""
    if type(value) in ATOMS:
        return []
    (pickler := _ListingPickler()).survey(value)
    return pickler.numbering.objects


def pair_up(
    copies: Mapping[Key, tuple[list[Any], list[Any]]], settled: TableIndex
) -> tuple[dict[int, Any], set[Key]]:
    """Match the new objects of some globals with the old ones. ``copies`` has both lists of each.

    Returns the old objects by the ids of the new, and the globals that cannot be kept after all.
    Two globals can disagree on which object is which, if one is a set of objects that look alike.
    """
    old_of: dict[int, Any] = {}
    new_of: dict[int, Any] = {}
    conflicting = set()
    for key, (news, olds) in sorted(copies.items(), key=lambda entry: -len(entry[1][0])):
        pairs = [(new, old) for new, old in zip(news, olds, strict=False) if new is not old]
        if len(news) == len(olds) and all(
            old_of.get(id(new), old) is old
            and new_of.get(id(old), new) is new
            and settled.key_of(new) is None
            for new, old in pairs
        ):
            old_of.update((id(new), old) for new, old in pairs)
            new_of.update((id(old), new) for new, old in pairs)
        else:
            conflicting.add(key)
    return old_of, conflicting


class Substitution:
    """This puts old objects in the place of new ones, in values that have just been unpickled."""

    def __init__(self, old_of: dict[int, Any], settled: TableIndex) -> None:
        self.old_of, self._settled = old_of, settled
        self._results = old_of | {id(old): old for old in old_of.values()}
        #: These are held so that their ids stay unique.
        self._visited: list[Any] = []

    def apply_safely(self, value: Any) -> Any:
        """Return the value with its substitutes. Parts that lie too deep keep their new copies."""
        try:
            return self._apply(value)
        except RecursionError:
            return value

    def _apply(self, value: Any) -> Any:
        if type(value) in ATOMS or issubclass(type(value), (type, ModuleType)):
            return value
        if id(value) not in self._results:
            self._visited.append(value)
            self._results[id(value)] = value
            if self._settled.key_of(value) is None:
                self._results[id(value)] = self._substitute(value)
        return self._results[id(value)]

    def _all(self, members: Any) -> list[Any] | None:
        """Return the members with their substitutes, or None if none has one."""
        if ATOMS.issuperset(map(type, members)):
            return None
        found = [self._apply(member) for member in members]
        return None if all(a is b for a, b in zip(found, members, strict=True)) else found

    def _substitute(self, value: Any) -> Any:
        if isinstance(value, dict):
            keys, values = self._all(value.keys()), self._all(value.values())
            if keys or values:
                pairs = list(zip(keys or value.keys(), values or value.values(), strict=True))
                value.clear()
                for key, member in pairs:
                    value[key] = member
        elif isinstance(value, (list, deque, set, tuple, frozenset)):
            if members := self._all(value):
                return _with_members(value, members)
        elif isinstance(value, MethodType):
            return MethodType(value.__func__, self._apply(value.__self__))
        elif isinstance(value, FunctionType):
            for cell in value.__closure__ or ():
                with contextlib.suppress(ValueError):  # The cell may be empty.
                    cell.cell_contents = self._apply(cell.cell_contents)
        elif type(value) is functools.partial:
            if parts := self._all((value.func, value.args, value.keywords)):
                return functools.partial(parts[0], *parts[1], **parts[2])
        else:
            for name, part in attributes_of(value).items():
                if (other := self._apply(part)) is not part:
                    object.__setattr__(value, name, other)
        return value


def _with_members(container: Any, members: list[Any]) -> Any:
    if isinstance(container, (list, deque)):
        container.clear()
        container.extend(members)
    elif isinstance(container, set):
        container.clear()
        container.update(members)
    else:
        base: Any = tuple if isinstance(container, tuple) else frozenset
        return base.__new__(type(container), members)
    return container
