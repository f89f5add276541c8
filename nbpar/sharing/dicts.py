"""A shared dict is a list of keys, a list of values and a hash table, all in the shared heap."""

from __future__ import annotations

import array
import dataclasses
import datetime
import enum
import numbers
import os
import reprlib
import zlib
from collections import Counter
from collections.abc import ItemsView, Iterator, ValuesView
from typing import Any, NoReturn, SupportsIndex

from nbpar import units
from nbpar.errors import TransferError
from nbpar.system.address import address_of
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.objects.lazy import LazyDict, picklable_buffer
from nbpar.transfer.objects.type_checks import is_instance
from .lists import SharedList, pack_list

_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15
#: A slot has the key's row plus one in its low bits, and some bits of its hash above them.
_ROW = (1 << 40) - 1


class _Unstable(Exception):
    """The key has no hash that is the same in every process."""


def _hash(key: Any) -> int:
    """Return a hash that is the same in every process, which ``hash`` is not for text."""
    if isinstance(key, str):
        return zlib.crc32(key.encode("utf-8", "surrogatepass"))
    if isinstance(key, int):
        return int.__hash__(key)
    if isinstance(key, bytes):
        return zlib.crc32(key)
    if isinstance(key, tuple):
        return hash(tuple(map(_hash, key)))
    if key is None:
        return 0
    if isinstance(key, numbers.Number) and key == key:
        return hash(key)
    if isinstance(key, frozenset):
        return sum(map(_hash, key))
    if isinstance(key, enum.Enum):
        return _hash(key.name)
    if isinstance(key, os.PathLike):
        return _hash(os.fspath(key).lower())
    if isinstance(key, datetime.datetime):
        epoch = datetime.datetime(1970, 1, 1, tzinfo=key.tzinfo and datetime.timezone.utc)
        return (key - epoch) // datetime.timedelta(microseconds=1)
    if isinstance(key, datetime.date):
        return key.toordinal()
    if is_instance(key, "uuid", "UUID"):
        return hash(key.int)
    if is_instance(key, "numpy", "bool_"):
        return int(key)
    if dataclasses.is_dataclass(key) and vars(type(key)).get("__eq__"):
        return _hash(tuple(getattr(key, f.name) for f in dataclasses.fields(key) if f.compare))
    raise _Unstable(key)


def _probe(key: Any, slots: int) -> tuple[int, int]:
    """Return the first slot to try, and the mark that the key's slot has."""
    mixed = (_hash(key) * _GOLDEN) & _MASK
    mixed = ((mixed ^ mixed >> 32) * _GOLDEN) & _MASK
    return mixed * slots >> 64, (mixed << 32) & _MASK & ~_ROW


class SharedDict(LazyDict):
    """This is a read-only dict in shared memory. Each access gives a fresh copy of the value."""

    def __init__(self, table: Any) -> None:
        self._table = memoryview(table)
        self._slots = self._table.cast("Q")
        self._keys: SharedList
        self._values: SharedList
        #: This makes the value for a key that is not there, as in a defaultdict.
        self._default: Any = None

    def _row(self, key: Any) -> int:
        hash(key)  # An unhashable key is a TypeError, as in a dict.
        slots = self._slots
        try:
            at, mark = _probe(key, len(slots))
        except _Unstable:
            return -1
        while slot := slots[at]:
            if slot & ~_ROW == mark and self._keys[row := (slot & _ROW) - 1] == key:
                return row
            at = (at + 1) % len(slots)
        return -1

    def __getitem__(self, key: Any) -> Any:
        if (row := self._row(key)) >= 0:
            return self._values[row]
        if self._default is None:
            raise KeyError(key)
        return self._default()

    def get(self, key: Any, default: Any = None) -> Any:
        return default if (row := self._row(key)) < 0 else self._values[row]

    def __contains__(self, key: object) -> bool:
        return self._row(key) >= 0

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._keys)

    def __reversed__(self) -> Iterator[Any]:
        return reversed(self._keys)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            "A shared dict is read-only. Change a copy, and share that: "
            "items = dict(shared); ...; shared = nbpar.share(items)"
        )

    __setitem__ = __delitem__ = __ior__ = _refuse
    update = setdefault = pop = popitem = clear = _refuse

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        state = {"_keys": self._keys, "_values": self._values, "_default": self._default}
        return SharedDict, (picklable_buffer(self._table, protocol),), state

    def __deepcopy__(self, memo: object = None) -> SharedDict:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        pairs = zip(self._keys[:3], self._values[:3], strict=True)
        first = [f"{reprlib.repr(key)}: {reprlib.repr(value)}" for key, value in pairs]
        listed = ", ".join(first + ["..."] * (len(self) > 3))
        return f"<shared dict of {units.count(len(self), 'item')}: {{{listed}}}>"


class _Values(ValuesView[Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[Any]:
        return iter(self._mapping._values)


class _Items(ItemsView[Any, Any]):
    _mapping: SharedDict

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return zip(self._mapping._keys, self._mapping._values, strict=True)


def pack_dict(source: dict[Any, Any], label: str) -> SharedDict:
    count = 2 * len(source) + 1
    slots = array.array("Q", [0]) * count
    for row, key in enumerate(source, 1):
        try:
            at, mark = _probe(key, count)
        except _Unstable as error:
            raise TransferError(
                f"`{label}` cannot be shared: another process could not look up its key "
                f"{reprlib.repr(key)} (a {type(error.args[0]).__name__}).\n"
                "  Nothing was changed. Use strings, numbers or tuples of them as keys."
            ) from None
        while slots[at]:
            at = (at + 1) % count
        slots[at] = mark | row
    shared = SharedDict(*shared_heap.copy_in([(address_of(slots), 8 * count)]))
    del slots
    shared._keys = pack_list(source, f"list({label})")
    shared._values = pack_list(source.values(), label, source)
    shared._default = int if type(source) is Counter else getattr(source, "default_factory", None)
    return shared
