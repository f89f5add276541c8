"""This module reads a folder of results, as a lazy sequence."""

import array
import io
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, SupportsIndex

from nbpar import units
from nbpar.errors import NbparError, add_note, warn
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.system import file_ranges
from nbpar.system.address import address_of
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.mappings import count_mapping, may_map
from nbpar.transfer.objects.lazy import LazyList, picklable_buffer
from . import index, records
from .folder import MANIFEST, Folder, Manifest

#: Below this size, reading a record is faster than mapping it.
_MAPPED = 128 << 10
_AGAIN = "Run the same nbpar.map call again: it computes only what is missing or damaged."


class Results(LazyList):
    """These are a folder's results as they were when it was opened. Each is read on access.

    No file stays open. Arrays and tensors may be written to; that changes only the copy.
    """

    _READ_ONLY = "Stored results are read-only. For a list to change, use list(results)."

    def __init__(self, folder: Folder, store: str, table: Any, rows: range) -> None:
        self._folder, self._store, self._rows = folder, store, rows
        self._memory = memoryview(table)
        self._table = self._memory.cast("Q")
        #: The records refer to these notebook names. A worker is sent their definitions.
        self._names: list[str] = []
        self._definitions: dict[str, Any] = {}
        #: With errors="collect", this holds the exceptions, which are not in the folder.
        self._failures: dict[int, BaseException] = {}
        #: This maps each large record that matched its checksum to its file's mtime at the time.
        self._checked: dict[int, int] = {}

    @property
    def missing(self) -> list[int]:
        """The indices that have no stored result."""
        sizes = self._table[1 :: index.WIDTH]
        return [at for at, row in enumerate(self._rows) if not sizes[row]]

    def _is_in(self, folder: Folder) -> bool:
        return os.path.realpath(self._folder.path) == os.path.realpath(folder.path)

    def _get(self, row: int) -> Any:
        if row in self._failures:
            return self._failures[row]
        with hidden_frames():
            record = self._record(row)
            try:
                return records.decode(record, self._find if self._names else None)
            except Exception as error:
                add_note(error, f"Raised on reading item {row} of {self._folder}.")
                raise

    def _record(self, row: int) -> memoryview:
        offset, size, where = self._table[index.WIDTH * row : index.WIDTH * (row + 1)]
        if not size:
            raise NbparError(f"Item {row} is missing from {self._folder}.\n  {_AGAIN}")
        try:
            file = io.FileIO(self._folder.part(self._store, where >> 32, "data"))
        except FileNotFoundError:
            raise NbparError(
                f"Item {row} is gone: {self._folder} was moved, deleted or restarted after it was "
                "opened.\n  Open it again with nbpar.load."
            ) from None
        stamp = None
        with file:
            if size >= _MAPPED and may_map():
                status = os.fstat(file.fileno())
                if offset + size > status.st_size:  # Touching the mapping would be a bus error.
                    raise self._damaged(row)
                skip, stamp = offset % file_ranges.GRAIN, status.st_mtime_ns
                view = file_ranges.map_file(file.fileno(), skip + size, offset - skip)
                record = count_mapping(view)[skip:]
                if self._checked.get(row) == stamp:
                    return record
            else:
                file.seek(offset)
                rest = record = memoryview(bytearray(size))
                while rest and (got := file.readinto(rest)):
                    rest = rest[got:]
        if zlib.crc32(record) != where & 0xFFFFFFFF:
            raise self._damaged(row)
        if stamp is not None:
            self._checked[row] = stamp
        return record

    def _damaged(self, row: int) -> NbparError:
        return NbparError(
            f"Item {row} in {self._folder} is damaged: it does not match its checksum.\n  {_AGAIN}"
        )

    def _find(self, module: str, name: str) -> Any:
        if module != "__main__":
            return None
        first, *rest = name.split(".")
        found = self._definitions.get(first, vars(sys.modules["__main__"]).get(first))
        for part in rest:
            found = getattr(found, part, None)
        if found is None:
            raise NbparError(
                f"The results in {self._folder} use `{name}`, which was defined in a notebook.\n"
                "  Run the cell that defines it, and read them again."
            )
        return found

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        main = vars(sys.modules["__main__"])
        definitions = {name: main[name] for name in self._names if name in main} | self._definitions
        state = {"_names": self._names, "_definitions": definitions, "_failures": self._failures}
        table = picklable_buffer(self._memory, protocol)
        return Results, (self._folder, self._store, table, self._rows), state

    def __repr__(self) -> str:
        missing = f", {len(lacking):,} missing" if (lacking := self.missing) else ""
        return f"<{units.count(len(self), 'result')} in {self._folder}{missing}>"


class Finished(Mapping[int, Any]):
    """This maps indices to stored results. It is the ``partial`` of a map's error."""

    def __init__(self, results: Results) -> None:
        self._results, self._sizes = results, results._table[1 :: index.WIDTH]

    def __contains__(self, key: object) -> bool:
        return isinstance(key, int) and 0 <= key < len(self._results) and self._sizes[key] > 0

    def __getitem__(self, key: int) -> Any:
        if key not in self:
            raise KeyError(key)
        return self._results[key]

    def __iter__(self) -> Iterator[int]:
        return (at for at, size in enumerate(self._sizes) if size)

    def __len__(self) -> int:
        return sum(map(bool, self._sizes))

    def __reduce__(self) -> Any:
        return Finished, (self._results,)

    def __repr__(self) -> str:
        return f"<{units.count(len(self), 'finished result')} in {self._results._folder}, by index>"


def open_results(folder: Folder, manifest: Manifest) -> Results:
    table = index.read_table(folder, manifest)
    rows = range(len(table) // index.WIDTH)
    # The table is shared, so sending the results to workers costs the same however many there are.
    table = table or array.array("Q", [0])
    (memory,) = shared_heap.copy_in([(address_of(table), len(table) * table.itemsize)])
    results = Results(folder, manifest.id, memory, rows)
    results._names = index.read_names(folder, manifest.id)
    return results


def load(path: str | os.PathLike[str]) -> Results:
    """Open the results that ``nbpar.map(..., to=path)`` wrote, as a lazy sequence.

    Unfinished results open with a warning; ``.missing`` lists the indices that are not there.
    Reading a result unpickles it, which can run code: open only folders that you trust.
    """
    with hidden_frames():
        folder = Folder.at(path, 'nbpar.load("features")')
        if not os.path.exists(folder.path):
            raise FileNotFoundError(
                f"There is no folder {folder} (looked for {folder.path}). "
                "nbpar.load opens what nbpar.map(..., to=) wrote."
            )
        if (manifest := folder.read()) is None:
            raise NbparError(
                f"{folder} is not a folder of results: it has no {MANIFEST}.\n"
                "  nbpar.load opens what nbpar.map(..., to=) wrote."
            )
        results = open_results(folder, manifest)
        missing = results.missing
        if manifest.count is None:
            held = units.count(len(results) - len(missing), "result")
            gaps = f"{len(missing):,} missing among them and " if missing else ""
            warn(
                f"{folder} is unfinished: it has {held}, with {gaps}an unknown number missing after "
                f"them, because the iterator of items had not ended. {_AGAIN}"
            )
        elif missing:
            which = units.numbered("item", missing[:1000])
            which = which if len(which) < 60 and len(missing) <= 1000 else f"from item {missing[0]}"
            warn(
                f"{folder} is unfinished: {len(missing):,} of {units.count(len(results), 'result')} "
                f"{'is' if len(missing) == 1 else 'are'} missing ({which}). {_AGAIN}"
            )
        return results
