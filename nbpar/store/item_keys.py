"""This module keeps a store's ``.items`` file, which has a key for each item: its digest."""

import io
import operator
import os
import zlib

from .folder import Folder, Manifest, private
from .writer import write_all

KEY = 8


def checksum(keys: bytearray, size: int) -> list[int]:
    """Return the size and the checksum of the first ``size`` bytes, as a manifest has them."""
    with memoryview(keys) as data:
        return [min(size, len(data)), zlib.crc32(data[:size])]


class ItemKeys:
    """These are the keys in memory, with a record of how many of them the file has."""

    def __init__(self, folder: Folder, store: str) -> None:
        self.name = f"{store}.items"
        self._path = folder.file(self.name)
        self.data = bytearray()
        #: This many bytes are the same in the file.
        self.saved = 0
        self.is_damaged = False
        self._checksum = [0, 0]

    def __len__(self) -> int:
        return len(self.data) // KEY

    def at(self, index: int) -> bytearray:
        return self.data[index * KEY : (index + 1) * KEY]

    def read(self, manifest: Manifest) -> None:
        if os.path.exists(self._path):
            with open(self._path, "rb") as file:
                self.data = bytearray(file.read())
        self.saved, self._checksum = len(self.data), manifest.items_checksum
        self.cut(len(self))
        if checksum(self.data, size := self._checksum[0]) != self._checksum:
            self.data, self.saved, self.is_damaged = self.data.ljust(size, b"\0"), 0, True

    def repair(self, keys: bytearray) -> bool:
        """Replace damaged keys with a call's if those match the checksum, and say whether it did."""
        size = self._checksum[0]
        if not (self.is_damaged and size) or checksum(keys, size) != self._checksum:
            return False
        self.data[:size], self.is_damaged = keys[:size], False
        return True

    def looks_damaged(self, index: int, key: bytes | bytearray) -> bool:
        """Return whether a key that is not ``key``, and that no checksum covers, is damaged.

        Old stores have such keys, and so do killed calls. Another item's differs in nearly all bytes.
        """
        stored = self.at(index)
        is_odd = sum(map(operator.eq, stored, key)) >= KEY // 2 or len(set(stored)) == 1
        return is_odd and index * KEY >= self._checksum[0]

    def compare(self, keys: bytearray, count: int | None) -> list[str]:
        """Name what differs in a call's keys, unless that turns out to be damage."""
        common, length = min(len(self.data), len(keys)), len(keys) // KEY
        if self.data[:common] != keys[:common]:
            pairs = ((at, keys[at * KEY : (at + 1) * KEY]) for at in range(length))
            first, key = next((at, key) for at, key in pairs if self.at(at) != key)
            self.is_damaged = self.looks_damaged(first, key)
            return [] if self.is_damaged else [f"the items (first at item {first})"]
        if length < len(self) or count not in (None, length):
            return [f"the number of items ({length:,}, not {count or len(self):,})"]
        return []

    def put(self, index: int, key: bytes) -> None:
        if self.at(index) != key:
            self.data[index * KEY : (index + 1) * KEY] = key
            self.saved = min(self.saved, index * KEY)

    def replace(self, keys: bytearray) -> None:
        self.saved = min(self.saved, len(keys)) if keys.startswith(self.data[: len(keys)]) else 0
        self.data = keys

    def cut(self, count: int) -> None:
        del self.data[count * KEY :]
        self.saved = min(self.saved, len(self.data))

    def write(self, *, sync: bool) -> None:
        mode = "r+" if os.path.exists(self._path) else "w"
        with io.FileIO(self._path, mode, opener=private) as file:
            file.seek(self.saved)
            write_all(file, self.data[self.saved :])
            file.truncate(len(self.data))
            if sync:
                os.fsync(file.fileno())
        self.saved = len(self.data)
