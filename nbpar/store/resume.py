"""This module works out which results a folder has, and whether they belong to this call."""

import io
import os
from collections.abc import Iterable, Iterator
from typing import Any

from nbpar import units
from nbpar.errors import NbparError
from nbpar.runtime.run.reporter import Reporter
from . import index
from .fingerprint import Digester
from .folder import Folder, Manifest, private
from .writer import write_all

_KEY = 8
#: Checking this many bytes takes long enough that the user is told.
_SLOW_CHECK = 2 << 30


def _listed(names: list[str]) -> str:
    if len(names) > 6:
        names = [*names[:5], f"{len(names) - 5} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


class ResumeState:
    """This is the kernel's record of which items a folder holds, and of which of them have results.

    An item's *key* is its digest. It is written before the result can be, so a later call can
    always tell which item a stored result came from.
    """

    def __init__(self, folder: Folder, if_changed: str, reporter: Reporter) -> None:
        self.folder, self._if_changed, self._reporter = folder, if_changed, reporter
        self.manifest = Manifest()
        #: This has a 1 for each item that need not be computed. It may be shorter than the items.
        self.stored = bytearray()
        self._digester = Digester(split=False)
        self._keys = bytearray()
        #: This many bytes of the keys are the same on disk.
        self._saved = 0
        self.refused: NbparError | None = None

    @property
    def seen(self) -> int:
        return len(self._keys) // _KEY

    def open(self, fingerprint: dict[str, str], items: Iterable[Any] | None) -> None:
        """Compare the folder with this call. ``items`` is None if they can be read only once."""
        keys = None
        if items is not None:
            keys = bytearray()
            for item in items:
                keys += self._digester.key(item)
        if (found := self.folder.read()) is not None:
            self._take_over(found, fingerprint, keys)
        manifest = self.manifest
        manifest.run += 1
        manifest.fingerprint = fingerprint
        if keys is not None:
            manifest.count = len(keys) // _KEY
            self._saved = len(self._keys) if keys.startswith(self._keys) else 0
            self._keys = keys
        self._void_from(self.seen)
        self.folder.write(manifest)
        self.folder.remove_all_but(manifest.id)
        self.save()

    def _take_over(self, found: Manifest, now: dict[str, str], keys: bytearray | None) -> None:
        table = index.read_table(self.folder, found)
        self.stored = index.present(table)
        if not any(self.stored):  # There is nothing to lose, as after a first try with a typo.
            self.stored.clear()
            return
        old_keys = self._read_keys(found)
        changes = _changed_parts(found.fingerprint, now)
        if keys is not None:
            changes += _changed_items(old_keys, found.count, keys)
        if changes and self._if_changed == "raise":
            raise self._refusal(changes)
        if changes and self._if_changed == "restart":
            self.stored.clear()
            return
        self.manifest, self._keys, self._saved = found, old_keys, len(old_keys)
        if (size := sum(table[1 :: index.WIDTH])) >= _SLOW_CHECK:
            self._reporter.hint(f"checking the {units.size(size)} of results in {self.folder}.")
        before = self.stored.count(1)
        self.stored = index.verify(self.folder, found.id, table)
        if damaged := before - self.stored.count(1):
            what = units.count(damaged, "damaged result")
            self._reporter.hint(f"computing {what} in {self.folder} again.")
        # Results whose keys did not reach the disk before a power cut cannot be trusted.
        if len(self.stored) > self.seen:
            found.cuts.append([found.run + 1, self.seen])
            del self.stored[self.seen :]

    def _refusal(self, changes: list[str]) -> NbparError:
        held = units.count(self.stored.count(1), "result")
        self.refused = NbparError(
            f"{self.folder} has {held} from a different call. What changed: {_listed(changes)}.\n"
            '  Pass if_changed="resume" to keep them and compute only the rest,\n'
            '  or if_changed="restart" to discard them. Or choose another folder.'
        )
        return self.refused

    def _path(self, manifest: Manifest) -> str:
        return self.folder.file(f"{manifest.id}.items")

    def _read_keys(self, manifest: Manifest) -> bytearray:
        if not os.path.exists(self._path(manifest)):
            return bytearray()
        with open(self._path(manifest), "rb") as file:
            keys = bytearray(file.read())
        del keys[len(keys) - len(keys) % _KEY :]
        return keys

    def _void_from(self, first: int) -> None:
        """Discard the results from item ``first`` on, once the manifest is next written."""
        if len(self.stored) > first:
            self.manifest.cuts.append([self.manifest.run, first])
            del self.stored[first:]

    def save(self) -> None:
        """Write the keys that are new."""
        path = self._path(self.manifest)
        try:
            with io.FileIO(path, "r+" if os.path.exists(path) else "w", opener=private) as file:
                file.seek(self._saved)
                write_all(file, self._keys[self._saved :])
                file.truncate(len(self._keys))
        except OSError as error:
            raise self.folder.unwritable(error) from None
        self._saved = len(self._keys)

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield an iterator's items, comparing each with the folder's as it comes."""
        keys, count = self._keys, 0
        for count, item in enumerate(items, 1):
            key, at = self._digester.key(item), (count - 1) * _KEY
            if at < len(keys) and keys[at : at + _KEY] != key:
                self._differs(count - 1, f"item {count - 1}")
                self._saved = min(self._saved, at)
            elif self.manifest.count is not None and count > self.manifest.count:
                self._differs(count - 1, f"the number of items (more than {count - 1:,})")
                self._write_count(None)
            keys[at : at + _KEY] = key
            yield item
        if count < (before := max(len(keys) // _KEY, self.manifest.count or 0)):
            self._differs(count, f"the number of items ({count:,}, not {before:,})")
            del keys[count * _KEY :]
            self._saved = min(self._saved, len(keys))
            self._void_from(count)
        self._write_count(count)
        self.save()

    def _differs(self, first: int, change: str) -> None:
        """Apply ``if_changed`` from item ``first`` on, as the earlier items were the same."""
        if self._if_changed == "raise":
            raise self._refusal([change])
        if self._if_changed == "restart":
            self._void_from(first)
            self._write_count(None)
            del self._keys[first * _KEY :]
            self._saved = min(self._saved, len(self._keys))

    def _write_count(self, count: int | None) -> None:
        self.manifest.count = count
        try:
            self.folder.write(self.manifest)
        except OSError as error:
            raise self.folder.unwritable(error) from None


def _changed_parts(before: dict[str, str], now: dict[str, str]) -> list[str]:
    """Name the parts of the fingerprint that differ.

    A name that only one call uses follows from a change in code, so the code is named instead.
    """
    changed = [name for name in now if before.get(name, now[name]) != now[name]]
    return changed or sorted(before.keys() ^ now.keys())


def _changed_items(before: bytearray, count: int | None, now: bytearray) -> list[str]:
    common = min(len(before), len(now))
    if before[:common] != now[:common]:
        starts = range(0, common, _KEY)
        first = next(at for at in starts if before[at : at + _KEY] != now[at : at + _KEY])
        return [f"the items (first at item {first // _KEY})"]
    length = len(now) // _KEY
    if len(now) < len(before) or count not in (None, length):
        return [f"the number of items ({length:,}, not {count or len(before) // _KEY:,})"]
    return []
