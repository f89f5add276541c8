"""In a worker, the writer calls the function and appends each result to files of its own.

No file has two writers at once, because appending is not atomic on a network folder.
"""

import contextlib
import errno
import io
import itertools
import os
import sys
import weakref
import zlib
from collections.abc import Callable
from typing import Any

from nbpar.errors import TransferError
from nbpar.runtime.common.batches import BatchFunction
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.hooks import TaskHooks
from nbpar.runtime.common.state import STATE
from nbpar.system.locks import ByteLock, try_lock
from . import index, records
from .folder import LOCK, Folder, private

#: Smaller pieces are joined for one write. Larger ones go a slice at a time, which is still in
#: the CPU's cache from its checksum.
_JOINED, _SLICE = 64 << 10, 512 << 10
_REMEDY = "Return plain data, arrays, tensors, or other objects that pickle can save."


def write_all(file: io.FileIO, data: Any) -> None:
    done = file.write(data)
    while done < len(data):
        done += file.write(memoryview(data)[done:])


class _Files:
    """These are the first data file and index file that no other process is appending to."""

    def __init__(self, folder: Folder, store: str) -> None:
        on_cluster = bool(STATE.rank.host)
        if on_cluster and getattr(folder.read(), "id", None) != store:  # The host joined late.
            raise OSError(errno.ENOENT, "this host does not share the notebook's folder")
        with contextlib.ExitStack() as stack:
            for number in itertools.count():
                self.number = number
                if (lock := try_lock(folder.file(LOCK), self.number + 1)) is None:
                    continue
                stack.callback(ByteLock.release, lock)
                with contextlib.suppress(FileExistsError):
                    # With no locks, only a new file is sure to have no other writer. Some network
                    # folders have locks that hold on one host only.
                    path = folder.part(store, self.number, "data")
                    reusing = lock.enforced and not on_cluster
                    data = io.FileIO(path, "a" if reusing else "x", opener=private)
                    self.data = stack.enter_context(data)
                    break
            path = folder.part(store, self.number, "index")
            self.index = stack.enter_context(io.FileIO(path, "a", opener=private))
            self.end = self.data.seek(0, os.SEEK_END)
            write_all(self.index, bytes(-self.index.seek(0, os.SEEK_END) % index.ENTRY_SIZE))
            self.close = weakref.finalize(self, stack.pop_all().close)

    def append(self, item: int, run: int, pieces: list[Any]) -> None:
        """Write a record and then its index entry, so that no entry points to missing data."""
        if len(pieces) == 1:
            gap, size, checksum = 0, len(pieces[0]), zlib.crc32(pieces[0])
            write_all(self.data, pieces[0])
        else:
            gap, size = -self.end % records.ALIGNMENT, sum(map(len, pieces))
            checksum = self._write(bytearray(gap), pieces)
        write_all(self.index, index.entry(item, self.end + gap, size, run, checksum))
        self.end += gap + size

    def _write(self, waiting: bytearray, pieces: list[Any]) -> int:
        checksum = 0
        for piece in pieces:
            if len(piece) < _JOINED:
                checksum = zlib.crc32(piece, checksum)
                waiting += piece
            if len(piece) >= _JOINED or len(waiting) >= _SLICE:
                write_all(self.data, waiting)
                waiting.clear()
            for at in range(0, len(piece) if len(piece) >= _JOINED else 0, _SLICE):
                part = memoryview(piece)[at : at + _SLICE]
                checksum = zlib.crc32(part, checksum)
                write_all(self.data, part)
        if waiting:
            write_all(self.data, waiting)
        return checksum


class _Names:
    """This pickling hook lets the notebook's classes and functions go by name, and lists them."""

    def __init__(self) -> None:
        self.known: set[str] = set()
        self.new: set[str] = set()

    def __call__(self, obj: Any) -> Any:
        found: Any = sys.modules["__main__"]
        for part in obj.__qualname__.split("."):
            found = getattr(found, part, None)
        if found is not obj:
            raise TransferError(
                f"The result cannot be stored: it refers to `{obj.__qualname__}`, and a class or "
                "function is stored by its name.\n  Define it at the top level of a cell or "
                "module. If it was redefined, make the objects that use it again."
            )
        if (name := obj.__qualname__.partition(".")[0]) not in self.known:
            self.new.add(name)
        return NotImplemented


class ResultWriter(TaskHooks):
    """This is a wrapper of the mapped function that stores each result in place of returning it."""

    def __init__(self, function: Callable[..., Any], folder: Folder, store: str, run: int) -> None:
        self._function, self._folder, self._store, self._run = function, folder, store, run
        self._names = _Names()
        self._encoder = records.Encoder(self._names)
        self._files: _Files | None = None

    def __reduce__(self) -> Any:
        return ResultWriter, (self._function, self._folder, self._store, self._run)

    def __call__(self, item: Any) -> list[None] | None:
        start, pid = self.status.item, os.getpid()
        result, is_batch = completed(self._function(item)), type(self._function) is BatchFunction
        if os.getpid() == pid:  # If not, the function forked, and this is the child.
            for number, each in enumerate(result if is_batch else [result], start):
                self._store_result(number, each)
        return [None] * len(result) if is_batch else None

    def _store_result(self, number: int, result: Any) -> None:
        try:
            try:
                pieces = self._encoder.encode(result)
            except Exception as error:
                what = "The result cannot be stored"
                raise self._encoder.failure(error, what, _REMEDY) from None
            self._append(number, pieces)
        finally:
            self._encoder.release()

    def _append(self, number: int, pieces: list[Any]) -> None:
        try:
            files = self._files = self._files or _Files(self._folder, self._store)
            if names := self._names.new:
                path = self._folder.part(self._store, files.number, "names")
                with io.FileIO(path, "a", opener=private) as file:
                    write_all(file, "\n".join(["", *sorted(names), ""]).encode())
                self._names.known |= names
                names.clear()
            files.append(number, self._run, pieces)
        except BaseException as error:
            # How much was written is not known, so the next item opens the files afresh.
            self.close()
            if isinstance(error, OSError):
                raise self._folder.unwritable(error) from None
            raise

    def finish_chunk(self, results: list[Any]) -> None:
        """On a cluster, sync the files, or a host's loss could lose results that count as done."""
        if self._files and STATE.rank.host:
            with contextlib.suppress(OSError):  # `Folder.flush` and the checksums will tell.
                for file in (self._files.data, self._files.index):
                    os.fsync(file.fileno())

    def close(self) -> None:
        files, self._files = self._files, None
        if files:
            with contextlib.suppress(OSError):  # `Folder.flush` and the checksums will tell.
                files.close()
