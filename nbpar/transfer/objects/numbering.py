"""This module numbers the objects that compare by identity, so that both ends can name them.

`transfer.identity` explains how the numbers are used.
"""

import enum
import itertools
import weakref
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from .type_checks import CachedFunction

#: A key is a table's serial number, followed by this many bits for a position in the table.
_POSITION_BITS = 32
#: The classes of these packages that compare by identity are only parts of values or of code.
_NOT_NUMBERED = {"builtins", "nbpar", "numpy", "pandas", "pyarrow", "typing", "dataclasses"}

_serials = itertools.count(1)
_written: "weakref.WeakValueDictionary[int, ObjectTable]" = weakref.WeakValueDictionary()


def compares_by_identity(kind: type) -> bool:
    """Return whether a copy of an instance would not pass for it in a comparison or in a set."""
    if kind is object:
        return True
    methods: Any = kind
    if methods.__eq__ is not object.__eq__ and methods.__hash__ is not object.__hash__:
        return False
    if issubclass(kind, (BaseException, enum.Enum, type, ModuleType, CachedFunction)):
        return False
    return str(kind.__module__).partition(".")[0] not in _NOT_NUMBERED


def serial_of(key: int) -> int:
    return key >> _POSITION_BITS


class ObjectTable:
    """This lists the numbered objects of one payload. Its order is the same at both ends."""

    __slots__ = ("__weakref__", "objects", "serial")

    def __init__(self, serial: int, objects: list[Any]) -> None:
        self.serial, self.objects = serial, objects

    @classmethod
    def register(cls, objects: list[Any]) -> "ObjectTable":
        """Return a new table to send. Results can refer to it for as long as it is held."""
        table = cls(next(_serials), objects)
        _written[table.serial] = table
        return table


class TableIndex:
    """This finds objects in some tables. It reads a table only when it must, as one may be huge."""

    def __init__(self) -> None:
        self.tables: dict[int, ObjectTable] = {}
        self._kinds: set[int] = set()
        self._keys: dict[int, int] = {}
        #: The types of these tables, and the keys of these, have not been noted yet.
        self._without_kinds: list[ObjectTable] = []
        self._without_keys: list[ObjectTable] = []

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(table.objects for table in self.tables.values())

    def add(self, table: ObjectTable) -> None:
        self.tables[table.serial] = table
        self._without_kinds.append(table)
        self._without_keys.append(table)

    def has_kind(self, kind: type) -> bool:
        while self._without_kinds:
            self._kinds.update(map(id, map(type, self._without_kinds.pop().objects)))
        return id(kind) in self._kinds

    def key_of(self, obj: object) -> int | None:
        if not self._without_keys:
            return self._keys.get(id(obj))
        if not self.has_kind(type(obj)):
            return None
        while self._without_keys:
            table = self._without_keys.pop()
            keys = itertools.count(table.serial << _POSITION_BITS)
            self._keys.update(zip(map(id, table.objects), keys, strict=False))
        return self._keys.get(id(obj))

    def find(self, key: int) -> Any:
        """Return the object with this key, or None if its table is not here."""
        return _at(self.tables.get(serial_of(key)), key)


def find_sent(key: int) -> Any:
    """Return the object that this process sent with a key, or None if its table is gone."""
    return _at(_written.get(serial_of(key)), key)


def _at(table: ObjectTable | None, key: int) -> Any:
    return table.objects[key % (1 << _POSITION_BITS)] if table else None
