"""A shared list is packed into one run of bytes in the shared heap.

Python objects cannot be shared as they are: reading one writes its reference count, and so copies
its page. Here each item is a record of bytes, and the list ends with where each one starts.
"""

from __future__ import annotations

import array
import itertools
import mmap
import reprlib
from collections.abc import Iterable
from typing import Any, SupportsIndex

from nbpar import units
from nbpar.errors import TransferError
from nbpar.store import records
from nbpar.system.address import address_of
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.mappings import count_mapping, may_map
from nbpar.transfer.memory.segment_cache import require_room
from nbpar.transfer.objects.lazy import LazyList, picklable_buffer

#: From this size on, an item's arrays are mapped copy-on-write instead of being copied.
_MAPPED = 256 << 10
_BUFFER = 16 << 20
_REMEDY = "Nothing was changed. Keep what is needed to open it, such as a path, in its place."


def _definition(number: int) -> Any:
    """Stand in a record for a class or function of the notebook. The list has the real one."""
    raise TransferError("This record can only be read through the shared list that holds it.")


class SharedList(LazyList):
    """This is a read-only list in shared memory. Each access gives a fresh copy of the item."""

    _READ_ONLY = (
        "A shared list is read-only. Change a copy, and share that: "
        "items = list(shared); ...; shared = nbpar.share(items)"
    )

    def __init__(self, memory: Any, count: int, rows: range) -> None:
        self._memory = memoryview(memory)
        self._starts = self._memory[-8 * (count + 1) :].cast("Q")
        self._rows = rows
        self._definitions: list[Any] = []

    def _get(self, row: int) -> Any:
        record = self._memory[self._starts[row] : self._starts[row + 1]]
        if records.has_buffers(record):
            record = _private(record)
        return records.decode(record, self._find if self._definitions else None)

    def _find(self, module: str, name: str) -> Any:
        return self._definitions.__getitem__ if module == __name__ and name[0] == "_" else None

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        layout = len(self._starts) - 1, self._rows
        # These go as state, because the methods of a class may refer back to this list.
        state = {"_definitions": self._definitions}
        return SharedList, (picklable_buffer(self._memory, protocol), *layout), state

    def __deepcopy__(self, memo: object = None) -> SharedList:
        return self

    __copy__ = __deepcopy__

    def __repr__(self) -> str:
        first = [reprlib.repr(item) for item in self[:3]] + ["..."] * (len(self) > 3)
        return f"<shared list of {units.count(len(self), 'item')}: [{', '.join(first)}]>"


def _private(record: memoryview) -> memoryview:
    if len(record) >= _MAPPED and may_map() and (view := shared_heap.private_view(record)):
        return count_mapping(view)
    return memoryview(bytearray(record))


class _Spool:
    """This collects bytes of unknown total size, in buffers that are freed as they are moved."""

    def __init__(self) -> None:
        self._buffers: list[mmap.mmap] = []
        self._room = 0

    def add(self, data: Any) -> None:
        while len(data) > self._room:
            if self._room:
                data = memoryview(data)
                self._buffers[-1].write(data[: self._room])
                data = data[self._room :]
            if self._buffers:
                require_room(_BUFFER)
            self._buffers.append(mmap.mmap(-1, _BUFFER, access=mmap.ACCESS_COPY))
            self._room = _BUFFER
        if data:
            self._room -= self._buffers[-1].write(data)

    def move(self) -> memoryview:
        memory = shared_heap.allocate(sum(buffer.tell() for buffer in self._buffers))
        for at, buffer in enumerate(self._buffers):
            shared_heap.write_into(memory, at * _BUFFER, address_of(buffer), buffer.tell())
            buffer.close()
        return memory


def pack_list(items: Iterable[Any], label: str, names: Iterable[Any] | None = None) -> SharedList:
    """Return a shared list of the items. ``names`` are their keys, for errors."""
    definitions: list[Any] = []
    numbers: dict[int, int] = {}

    def define(obj: Any) -> Any:
        if id(obj) not in numbers:
            numbers[id(obj)] = len(definitions)
            definitions.append(obj)
        return _definition, (numbers[id(obj)],)

    encoder, spool, starts, end = records.Encoder(define), _Spool(), array.array("Q"), 0
    for item in items:
        try:
            pieces = encoder.encode(item)
        except Exception as error:
            key = next(itertools.islice(names or (), len(starts), None), len(starts))
            raise encoder.failure(error, f"`{label}[{key!r}]` cannot be shared", _REMEDY) from None
        if len(pieces) > 1:
            spool.add(bytes(gap := -end % records.ALIGNMENT))
            end += gap
        starts.append(end)
        for piece in pieces:
            spool.add(piece)
            end += len(piece)
    starts.append(end)
    spool.add(bytes(-end % 8))
    spool.add(memoryview(starts).cast("B"))
    shared = SharedList(spool.move(), len(starts) - 1, range(len(starts) - 1))
    shared._definitions = definitions
    return shared
