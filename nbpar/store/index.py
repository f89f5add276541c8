"""This module finds each item's record: it merges the writers' index files into one table."""

from __future__ import annotations

import array
import contextlib
import os
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from .folder import Folder, Manifest

#: An entry holds the item, its record's offset and size, the run, and the record's checksum.
_FIELDS = struct.Struct("<QQQII")
ENTRY_SIZE = _FIELDS.size + 4
#: Any bytes that are followed by their own CRC-32 have this CRC-32.
_RESIDUE = 0x2144DF1C
#: An item's row in the table is its offset, its size (0 if missing), and file << 32 | checksum.
WIDTH = 3
_BLOCK = 1 << 20


def entry(item: int, offset: int, size: int, run: int, checksum: int) -> bytes:
    fields = _FIELDS.pack(item, offset, size, run, checksum)
    return fields + zlib.crc32(fields).to_bytes(4, "little")


def _entries(path: str) -> Iterator[tuple[int, ...]]:
    """Yield the entries of an index file that are whole and match their own checksum."""
    crc, unpack = zlib.crc32, _FIELDS.unpack_from
    with open(path, "rb") as file:
        while block := file.read(ENTRY_SIZE << 14):
            for at in range(0, len(block) - ENTRY_SIZE + 1, ENTRY_SIZE):
                if crc(block[at : at + ENTRY_SIZE]) == _RESIDUE:
                    yield unpack(block, at)


def read_table(folder: Folder, manifest: Manifest) -> array.array[int]:
    """Build the table for ``manifest.count`` items or, failing that, up to the last one stored."""
    count, cuts = manifest.count, manifest.cuts
    runs = array.array("I", [0]) * (count or 0)
    table = array.array("Q", [0]) * (WIDTH * len(runs))
    for number in folder.numbers(manifest.id, "index"):
        with contextlib.suppress(FileNotFoundError):
            end = os.path.getsize(folder.part(manifest.id, number, "data"))
            entries = _entries(folder.part(manifest.id, number, "index"))
            for item, offset, size, run, checksum in entries:
                if offset + size > end or (cuts and any(run < r and item >= i for r, i in cuts)):
                    continue
                if item >= len(runs):
                    if count is not None:
                        continue
                    table.frombytes(bytes(table.itemsize * WIDTH * (item + 1 - len(runs))))
                    runs.frombytes(bytes(runs.itemsize * (item + 1 - len(runs))))
                if run >= runs[item]:
                    runs[item], at = run, WIDTH * item
                    table[at], table[at + 1], table[at + 2] = offset, size, number << 32 | checksum
    return table


def present(table: array.array[int]) -> bytearray:
    """Return a byte for each item, which is 1 if it has a record."""
    return bytearray(map(bool, table[1::WIDTH]))


def verify(folder: Folder, store: str, table: array.array[int]) -> bytearray:
    """Return a byte for each item, which is 1 if it has a record that matches its checksum."""
    found = present(table)
    files: dict[int, BinaryIO] = {}
    with contextlib.ExitStack() as stack:
        for item, stored in enumerate(found):
            if not stored:
                continue
            offset, size, where = table[WIDTH * item : WIDTH * (item + 1)]
            if (file := files.get(number := where >> 32)) is None:
                path = folder.part(store, number, "data")
                file = files[number] = stack.enter_context(open(path, "rb"))
            file.seek(offset)
            checksum = 0
            while size and (block := file.read(min(size, _BLOCK))):
                checksum, size = zlib.crc32(block, checksum), size - len(block)
            found[item] = not size and checksum == where & 0xFFFFFFFF
    return found


def read_names(folder: Folder, store: str) -> list[str]:
    """Return the names of the notebook's classes and functions that the records refer to."""
    names: set[str] = set()
    for number in folder.numbers(store, "names"):
        with open(folder.part(store, number, "names"), "rb") as file:
            names.update(file.read().decode(errors="replace").split())
    return sorted(names)
