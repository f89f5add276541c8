"""This module notices any change to a set of objects, and tells a cache from state.

Python cannot report writes, so a snapshot holds each object's members and attributes and later
compares them by identity. An object whose state is in C is compared by `mutations.full_digest`.
"""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import re
import types
from collections.abc import Container, Iterable, Sequence
from typing import Any, NamedTuple

from nbpar.transfer import mutations
from nbpar.transfer.objects.type_checks import ATOMS, CachedFunction
from nbpar.transfer.payload import MappedSegment
from . import objects
from .objects import CODE, COMMON, FIXED, OPAQUE
from .values import is_figure_part

_CACHE_WORDS = frozenset({"cache", "caches", "cached", "pycache", "memo", "memoized"})
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
MISSING = object()
#: At most this many cached containers are added, since that keeps them alive.
_RESULTS = 64
#: From this many members on, a container's own containers are compared as a batch.
_MANY = 32
#: Up to this many objects and members, a comparison takes a few microseconds.
_SMALL = 100


class Change(NamedTuple):
    """This is an object that differs from its snapshot, with the name to show for it."""

    label: str
    obj: Any = None
    #: This is set if it only gained entries or filled blanks, as a cache does.
    grew: bool = False
    #: This is set if it is a container that has more members than it had.
    is_longer: bool = False


def has_cache_word(text: str) -> bool:
    """Return whether a name or path says that it is a cache, as `fibCache` does and `memos` not."""
    return not _CACHE_WORDS.isdisjoint(map(str.lower, _WORD.findall(text)))


@functools.lru_cache(maxsize=4096)
def is_cache(label: str) -> bool:
    return has_cache_word(label.rpartition(".")[2])


def same(old: Any, new: Any) -> bool:
    """Return whether the two are one object, or are equal and immutable."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return _all_same(old, new)
    return objects.nature(type(old)) == FIXED and bool(old == new)


def rebound(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [name for name, value in before.items() if not same(value, now.get(name))]


def _all_same(old: Sequence[Any], new: Sequence[Any]) -> bool:
    return len(old) == len(new) and (all(map(operator.is_, old, new)) or all(map(same, old, new)))


class _ContainerBatch:
    """This is many lists or many dicts, such as a table's records, which are compared at once."""

    def __init__(self, label: str, containers: list[Any]) -> None:
        self._label, self._containers = label, containers
        self._sizes = list(map(len, containers))
        self._parts = [list(part) for part in self._read()]

    def _read(self) -> list[Iterable[Any]]:
        """Return the members end to end. For dicts, that is the keys and then the values."""
        containers, flat = self._containers, itertools.chain.from_iterable
        if type(containers[0]) is list:
            return [flat(containers)]
        return [flat(containers), flat(map(dict.values, containers))]

    def changes(self) -> list[Change]:
        pairs = zip(self._parts, self._read(), strict=True)
        same_sizes = self._sizes == list(map(len, self._containers))
        if same_sizes and all(all(map(operator.is_, old, new)) for old, new in pairs):
            return []
        found, start = [], 0
        for obj, size in zip(self._containers, self._sizes, strict=True):
            old = [member for part in self._parts for member in part[start : start + size]]
            found += _changed_members(self._label, obj, old)
            start += size
        return found


class Snapshot:
    """This holds objects as they were when added. It skips those whose id is ``exempt``.

    The kernel passes ``figures=False``, since only it has the figures and it may draw on them.
    """

    def __init__(
        self,
        exempt: Container[int] = (),
        mapped: Sequence[MappedSegment] = (),
        *,
        figures: bool = True,
    ) -> None:
        self._exempt, self._mapped, self._figures = exempt, mapped, figures
        self.seen: set[int] = set()
        self._plain: list[tuple[str, Any, list[Any], dict[str, Any]]] = []
        self._opaque: list[tuple[str, Any, object]] = []
        self._batches: list[_ContainerBatch] = []
        self._size = 0
        #: This stays set while it meets nothing exempt, no code, and no array that may be a view.
        self.is_whole = True
        self._memoized: list[tuple[str, Any]] = []
        self._room = _RESULTS
        #: This is set if any of the user's functions here calls `len`.
        self._calls_len = False
        #: These are the labels of the caches that have been filled.
        self.caches: set[str] = set()

    @property
    def is_small(self) -> bool:
        return self._size <= _SMALL and not self._opaque and not self._batches

    def add(self, label: str, root: Any, *, code: bool = False) -> Snapshot:
        """Add all that the root holds. With ``code``, enter functions and classes too."""
        stack = [(label, root)]
        while stack:
            label, obj = stack.pop()
            nature = objects.nature(type(obj))
            if nature == FIXED or id(obj) in self.seen:
                continue
            exempt = id(obj) in self._exempt
            if exempt or nature in (CODE, OPAQUE):
                self.is_whole = False
            if exempt or (nature == CODE and not code):
                continue
            self.seen.add(id(obj))
            if type(obj) is CachedFunction and objects.is_users(obj):
                self._memoized.append((label, obj))
            if type(obj) is types.FunctionType and objects.is_users(obj):
                self._calls_len |= "len" in obj.__code__.co_names
            if nature == OPAQUE:
                if not _only_counts(obj) and (self._figures or not is_figure_part(obj)):
                    self._opaque.append((label, obj, mutations.full_digest(obj, self._mapped)))
                continue
            members, named = objects.contents(obj), objects.attributes(obj)
            if objects.is_users(obj) if nature == CODE else type(obj) not in (tuple, frozenset):
                self._plain.append((label, obj, members, named))
                self._size += 1 + len(members) + len(named)
            if members := objects.without_atoms(members):
                stack += [(label, member) for member in self._add_batches(label, members)]
            if named:
                ours = nature == CODE or objects.is_users(type(obj))
                stack += [
                    (label if name[:2] == "__" else f"{label}.{name}", value)
                    for name, value in named.items()
                    if type(value) not in ATOMS and (ours or not is_cache(name))
                ]
            if code and nature != CODE and type(obj).__module__ == "__main__":
                stack.append((type(obj).__name__, type(obj)))
        return self

    def _add_batches(self, label: str, members: list[Any]) -> list[Any]:
        """Add the plain containers among many members in bulk, and return the members left over."""
        others: list[Any] = []
        while len(members) >= _MANY:
            fresh = dict(zip(map(id, members), members, strict=True))
            if not COMMON.issuperset(map(type, members)):
                others += [member for member in members if type(member) not in COMMON]
                fresh = {key: obj for key, obj in fresh.items() if type(obj) in COMMON}
            known = self.seen.intersection(fresh)
            known.update(filter(self._exempt.__contains__, fresh if self._exempt else ()))
            others += map(fresh.pop, known)
            common = list(fresh.values())
            self.seen.update(fresh)
            for kind in (dict, list):
                if alike := [obj for obj in common if type(obj) is kind]:
                    self._batches.append(_ContainerBatch(label, alike))
            members = objects.without_atoms(objects.members_of(common))
        return others + members

    def _add_results(self, found: list[Change]) -> None:
        """Add what the caches hold, since a cache is harmless only while nobody changes that."""
        held = [(label, _results_of(function)) for label, function in self._memoized if self._room]
        held += [(c.label, objects.contents(c.obj)) for c in found if c.label in self.caches]
        for label, results in held:
            for result in results:
                if self._room and type(result) in (list, dict, set) and id(result) not in self.seen:
                    self._room -= 1
                    self.add(f"{label}.results", result)

    def changes(self, *, caches: bool = False) -> list[Change]:
        """Return the changes so far. With ``caches``, an object that is named as one may grow."""
        found = [
            Change(label, obj)
            for label, obj, state in self._opaque
            if mutations.full_digest(obj, self._mapped) != state
        ]
        for batch in self._batches:
            found += batch.changes()
        for label, obj, members, named in self._plain:
            found += _changed_members(label, obj, members)
            if type(obj) is not dict and type(obj) is not list:
                found += _changed_attributes(label, obj, named)
        if caches:
            grown = [c for c in found if c.grew and is_cache(c.label)]
            self.caches |= {c.label for c in grown}
            self.caches -= {c.label for c in grown if self._calls_len and _is_numbering(c.obj)}
            self._add_results(found)
            return [c for c in found if not (c.grew and c.label in self.caches)]
        return found


def _only_counts(obj: Any) -> bool:
    """Return whether the object never changes, except for counting how often it was asked."""
    return objects.is_one_of(obj, "sklearn.neighbors", "KDTree BallTree")


def _is_numbering(obj: Any) -> bool:
    """Return whether a dict numbers its keys in call order, by `ids.setdefault(w, len(ids))`."""
    if not isinstance(obj, dict) or type(last := next(reversed(obj.values()), None)) is not int:
        return False
    pairs = zip(reversed(obj.values()), itertools.count(last, -1))
    return -1 <= last - len(obj) <= 1 and all(type(v) is int and v == n for v, n in pairs)


def _results_of(function: Any) -> list[Any]:
    """Return what a `functools.lru_cache` holds, which only the garbage collector is shown."""
    parts = [part for part in gc.get_referents(function) if part is not vars(function)]
    if function.cache_parameters()["maxsize"] is None:
        return [value for part in parts if type(part) is dict for value in part.values()]
    table = [p for p in parts if type(p) is dict][-1:]  # It comes after the results.
    return [part for part in parts if not any(part is p for p in table)]


def _changed_members(label: str, obj: Any, before: list[Any]) -> list[Change]:
    if _all_same(before, now := objects.contents(obj)):
        return []
    grew = isinstance(obj, dict) and _gained(before, now)
    return [Change(label, obj, grew, len(now) > len(before))]


def _gained(old: list[Any], new: list[Any]) -> bool:
    before, after = len(old) // 2, len(new) // 2
    return after > before and _all_same(old, new[:before] + new[after : after + before])


def _changed_attributes(label: str, obj: Any, before: dict[str, Any]) -> list[Change]:
    after, found = objects.attributes(obj), []
    for name in before.keys() | after.keys():
        old = before.get(name, MISSING)
        if same(old, after.get(name, MISSING)):
            continue
        if isinstance(getattr(type(obj), name, None), functools.cached_property):
            continue
        library = objects.nature(type(obj)) != CODE and not objects.is_users(type(obj))
        blank = old is MISSING or old is None
        if library and (is_cache(name) or (old is MISSING and name[0] == "_")):
            continue
        found.append(Change(f"{label}.{name}", obj, blank and (name[0] == "_" or not library)))
    return found
