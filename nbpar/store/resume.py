"""This module works out which results a folder has, and whether they belong to this call."""

from __future__ import annotations

import array
import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nbpar import units
from nbpar.errors import NbparError, warn
from nbpar.runtime.run.input_survey import runs_no_code
from nbpar.runtime.run.reporter import Reporter
from nbpar.system.locks import ByteLock
from . import index
from .digests import Digester
from .fingerprint import SCHEME, CallFingerprint
from .first_digests import FirstDigester
from .folder import Folder, Manifest
from .item_keys import ItemKeys, checksum

#: Checking this many bytes takes long enough that the user is told.
_SLOW_CHECK = 2 << 30


def _listed(names: list[str]) -> str:
    if len(names) > 6:
        names = [*names[:5], f"{len(names) - 5} more"]
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


class ResumeState:
    """This is the kernel's record of which items a folder holds, and of which of them have results.

    An item's *key* is its digest. It is written before the result can be, so a later call can
    always tell which item a stored result came from. Nothing need be written until there is an item
    to compute, so finished results can be on a read-only disk.
    """

    def __init__(self, folder: Folder, if_changed: str, reporter: Reporter) -> None:
        self.folder, self._if_changed, self._reporter = folder, if_changed, reporter
        self.manifest = Manifest(items_scheme=SCHEME)
        #: This has a 1 for each item that need not be computed. It may be shorter than the items.
        self.stored = bytearray()
        self.refused: NbparError | None = None
        self._digester, self._first_digester = Digester(split=False), FirstDigester(split=False)
        self._keys = ItemKeys(folder, self.manifest.id)
        #: These are the manifest of the results that this call keeps, and the last one written.
        self._found: Manifest | None = None
        self._written: Manifest | None = None
        #: This is the folder's lock, or the error that says why the folder cannot be written to.
        self._lock: ByteLock | OSError | None = None
        self._has_all_keys = False

    @property
    def seen(self) -> int:
        return len(self._keys)

    def open(self, call: CallFingerprint, items: Iterable[Any] | None) -> None:
        """Compare the folder with this call. ``items`` is None if they can be read only once."""
        self._call = call
        try:
            self._lock = self.folder.claim()
        except OSError as error:
            if self.folder.read() is None:
                raise
            self._lock = error
        found = self.folder.read()
        table = index.read_table(self.folder, found) if found else array.array("Q")
        # With no results there is nothing to lose, as after a first try with a typo.
        if found and any(table[1 :: index.WIDTH]):
            self._found, self.stored = found, index.present(table)
            self._keys = ItemKeys(self.folder, found.id)
            self._keys.read(found)
        keys = None if items is None else self._all_keys(items)
        if self._found and self._may_keep(self._found, keys):
            self.manifest = copy.deepcopy(self._found)
            self._verify(table)
        else:
            self._found, self.stored = None, bytearray()
            self._keys = ItemKeys(self.folder, self.manifest.id)
        manifest = self.manifest
        manifest.run, manifest.scheme = manifest.run + 1, SCHEME
        manifest.fingerprint, manifest.settings = call.fingerprint, call.settings
        if keys is not None:
            self._keys.replace(keys)
            manifest.count, self._has_all_keys = self.seen, True
        self._void_from(self.seen)

    def close(self) -> None:
        if isinstance(self._lock, ByteLock):
            self._lock.release()

    def _all_keys(self, items: Iterable[Any]) -> bytearray:
        keys, key = bytearray(), self._digester.key
        is_old = self._found and self._found.items_scheme == 1
        for number, item in enumerate(items):
            keys += self._key(number, item, may_refill=False) if is_old else key(item)
        return keys

    def _key(self, number: int, item: Any, *, may_refill: bool) -> bytes:
        """Return an item's key. It replaces the folder's, if that is this item's in scheme 1."""
        key = self._digester.key(item, may_refill=may_refill)
        if self._found and self._found.items_scheme == 1:
            if (stored := self._keys.at(number)) in (b"", key):
                return key
            if stored == (first := self._first_digester.key(item)):
                self._keys.put(number, key)
            elif self._keys.looks_damaged(number, first):
                self._keys.is_damaged = True
        return key

    def _may_keep(self, found: Manifest, keys: bytearray | None) -> bool:
        """Return whether the folder's results stay. Raise if the user must decide that."""
        changes = self._call.changed_parts(found)
        changes += self._call.changed_settings(found, self._digester.packages)
        is_repaired = keys is not None and self._keys.repair(keys)
        if keys is not None and not self._keys.is_damaged:
            changes += self._keys.compare(keys, found.count)
        if (changes or self._keys.is_damaged) and self._if_changed != "resume":
            if self._if_changed == "raise":
                raise self._refusal(changes)
            return False
        if is_repaired:
            warn(f"{self._damage()}, but its checksum shows that the items are the same.")
        return True

    def _verify(self, table: array.array[int]) -> None:
        if (size := sum(table[1 :: index.WIDTH])) >= _SLOW_CHECK:
            self._reporter.hint(f"checking the {units.size(size)} of results in {self.folder}.")
        before = self.stored.count(1)
        self.stored = index.verify(self.folder, self.manifest.id, table)
        if damaged := before - self.stored.count(1):
            what = units.count(damaged, "damaged result")
            self._reporter.hint(f"computing {what} in {self.folder} again.")
        # Results whose keys did not reach the disk before a power cut cannot be trusted.
        if unknown := self.stored.count(1, self.seen):
            what = units.count(unknown, "result")
            warn(f"{self._damage()}: it is too short, so {what} must be computed again.")
        if len(self.stored) > self.seen:
            self.manifest.cuts.append([self.manifest.run + 1, self.seen])
            del self.stored[self.seen :]

    def _damage(self) -> str:
        return f"The list of items in {self.folder}, {self._keys.name}, is damaged"

    def _refusal(self, changes: list[str]) -> NbparError:
        """Return the error for these changes or, if there are none, for the damaged keys."""
        held = units.count(self.stored.count(1), "result")
        cause = f"{self._damage()}, so its {held} cannot be matched with this call's items."
        if changes:
            cause = (
                f"{self.folder} has {held} from a different call. What changed: {_listed(changes)}."
            )
        self.refused = NbparError(
            f'{cause}\n  Pass if_changed="resume" to keep them and compute only the rest,\n'
            '  or if_changed="restart" to discard them. Or choose another folder.'
        )
        return self.refused

    def _void_from(self, first: int) -> None:
        """Discard the results from item ``first`` on, once the manifest is next written."""
        if len(self.stored) > first:
            self.manifest.cuts.append([self.manifest.run, first])
            del self.stored[first:]

    def begin_writing(self, hosts_lacking: Callable[[str, bytes], list[str]] | None) -> None:
        """Make the folder ready for workers. Those of a cluster must be able to see it."""
        if hosts_lacking:
            with self._writing():
                self.folder.require_shared(hosts_lacking)
        self.save(seal=True)

    def save(self, *, seal: bool = False) -> None:
        """Write what is new. With ``seal``, the manifest's checksum then covers every key.

        It never covers a key that is about to change, or a crash would look like damage.
        """
        manifest, keys = self.manifest, self._keys
        with self._writing():
            if manifest.items_checksum[0] > keys.saved:
                manifest.items_checksum = checksum(keys.data, keys.saved)
            self._write_manifest()
            keys.write(sync=seal)
            if seal:
                manifest.items_checksum = checksum(keys.data, keys.saved)
                manifest.items_scheme = SCHEME if self._has_all_keys else manifest.items_scheme
                self._write_manifest()

    def seal_if_writing(self) -> None:
        if self._written:
            self.save(seal=True)

    def finish(self) -> None:
        """Wait until all is on disk. A call that has only found its results there need not write."""
        is_optional = self._found and not self._written
        with contextlib.suppress(*[NbparError] if is_optional else []), self._writing():
            self.save(seal=True)
            self.folder.flush(self.manifest.id)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        if isinstance(self._lock, OSError):
            raise self.folder.unwritable(self._lock)
        try:
            yield
        except OSError as error:
            raise self.folder.unwritable(error) from None

    def _write_manifest(self) -> None:
        if self.manifest != self._written:
            self.folder.write(self.manifest)
            if self._written is None:
                self.folder.remove_all_but(self.manifest.id)
            self._written = copy.deepcopy(self.manifest)

    def expects_end_at(self, number: int) -> bool:
        """Return whether an iterator that has not ended had this many items in an earlier call."""
        return not self._has_all_keys and self.manifest.count == number

    def follow(self, items: Iterator[Any]) -> Iterator[Any]:
        """Yield an iterator's items, comparing each with the folder's as it comes."""
        keys, manifest, count = self._keys, self.manifest, 0
        may_refill, packages = not runs_no_code(items), self._digester.packages
        compared = len(packages)
        for number, item in enumerate(items):
            key, count = self._key(number, item, may_refill=may_refill), number + 1
            if self._found and compared < len(packages):
                compared = len(packages)
                if settings := self._call.changed_settings(self._found, packages):
                    self._differs(number, settings)
            if keys.at(number) not in (b"", key):
                is_damaged = keys.is_damaged or keys.looks_damaged(number, key)
                self._differs(number, [] if is_damaged else [f"item {number}"])
            elif manifest.count is not None and count > manifest.count:
                self._differs(number, [f"the number of items (more than {number:,})"])
                manifest.count = None
            keys.put(number, key)
            yield item
        if count < (before := max(len(keys), manifest.count or 0)):
            self._differs(count, [f"the number of items ({count:,}, not {before:,})"])
            keys.cut(count)
            self._void_from(count)
        manifest.count, self._has_all_keys = count, True
        self.seal_if_writing()

    def _differs(self, first: int, changes: list[str]) -> None:
        """Apply ``if_changed`` from item ``first`` on, as the earlier items were the same."""
        if self._if_changed == "raise":
            raise self._refusal(changes)
        if self._if_changed == "restart":
            self._void_from(first)
            self.manifest.count = None
            self._keys.cut(first)
