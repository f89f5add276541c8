"""This module cuts the inputs of a map into chunks."""

from __future__ import annotations

import itertools
import math
import os
import reprlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nbpar import system, units
from nbpar.errors import TransferError
from nbpar.runtime.common import batches
from nbpar.runtime.common.row_windows import RowWindow, WithRows, is_worth_a_window
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.transfer.code.code_names import name_in
from nbpar.transfer.memory.reusable import ReusableSegments
from nbpar.transfer.objects.type_checks import ATOMS, is_dataset
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender
from . import input_survey
from .chunk import Chunk

_SLICEABLE = (list, tuple, range)
#: A chunk from an iterator ends after this many seconds of reading, bytes, or segments.
_READ_SECONDS = 0.02
CHUNK_BYTES = 16 << 20
_CHUNK_HANDLES = 4
#: A batch cannot end early, so its later items go without segments, to spare descriptors.
_BATCH_HANDLES = 16
#: From this size on, items may hold a large object in common, which is worth sending once.
_LARGE_ITEM = 64 << 10
_SMALL_ITEM = 1 << 10
#: This shortens the reprs of items in messages.
SHORT = reprlib.Repr()
SHORT.maxstring = SHORT.maxother = 70


class NoItemYet(Exception):
    """An input has no item now, but may have one later."""


def _is_flat_tuple(item: Any) -> bool:
    return type(item) is tuple and ATOMS.issuperset(map(type, item))


def brief(item: Any) -> str:
    """Describe a value in one short line."""
    shape = getattr(item, "shape", None)
    if isinstance(shape, tuple) and shape:
        return f"{type(item).__name__} of shape {tuple(shape)}"
    text = " ".join(SHORT.repr(item).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


class _RowSender:
    """This packs each chunk with its rows of ``arrays``, in segments that later chunks use again."""

    def __init__(self, arrays: dict[int, tuple[str, Any]], workers: int) -> None:
        self._arrays, self._segments = arrays, ReusableSegments(2 * workers * len(arrays))

    def pack(self, chunk: Chunk, sender: Sender) -> Payload:
        items = WithRows(chunk.items, chunk.start, self._arrays)
        return sender.pack(items, "the item", placer=self._segments.lend_copies)


class Feed:
    """This gives the items of a map's inputs, zipped. A dataset's items are its indices."""

    #: Whether the last read took so long that finished results should be handed over first.
    is_slow = False
    #: If there is one, this is ready to be read when an item has come that was not there before.
    wakeup: system.WakeupPipe | None = None
    #: What messages call a process that works on these items.
    process_noun = "worker"

    def __init__(self, inputs: Sequence[Any], batch_size: int | None = None) -> None:
        #: With a batch size, each call takes a list of that many items.
        self.batch_size, self.items_per_call = batch_size, batch_size or 1
        #: If the items have names of their own, as rows do, this returns one from its index.
        self.name_of_index: Callable[[int], str] | None = None
        self.datasets = {
            at: source
            for at, source in enumerate(inputs)
            if is_dataset(source) or (batch_size and batches.is_sliced(source))
        }
        #: Whether each item is a tuple of arguments.
        self.star = len(inputs) > 1
        columns = [range(len(s)) if at in self.datasets else s for at, s in enumerate(inputs)]
        #: Whether the items can be had by slicing.
        self.sliceable = all(type(column) in _SLICEABLE for column in columns)
        self._columns = columns
        self.items: Iterator[Any] = zip(*columns, strict=False) if self.star else iter(columns[0])
        #: Whether reading the items runs none of the user's code, and so changes none of them.
        self.runs_no_code = self.sliceable or input_survey.runs_no_code(self.items)
        #: Whether the items of an iterator are pickled a chunk at a time, as those of a list are.
        self.packs_together = False
        self._has_checked_input = False
        self.length = _length(columns)
        #: The index of the next item.
        self.taken = 0
        self.exhausted = self.sliceable and self.length == 0
        #: What the input raised when the next item was asked for.
        self.error: Exception | None = None
        #: The ranges of items that were passed over, as their ends by their starts.
        self.skipped: dict[int, int] = {}
        #: The items of a batch that is waiting for the input to give the rest.
        self._begun_batch: Chunk | None = None
        #: This is set if the rows of some inputs travel with the chunks.
        self._rows: _RowSender | None = None

    def pack(self, chunk: Chunk, sender: Sender) -> list[Payload]:
        """Pickle one of this feed's chunks."""
        if self._rows is None:
            return chunk.pack(sender)
        return [self._rows.pack(chunk, sender)]

    def open_windows(self, namespace: dict[str, Any], workers: int) -> dict[int, RowWindow]:
        """Have the chunks bring the rows of very large arrays, and return stand-ins for those."""
        arrays = {
            at: (name_in(namespace, data) or "dataset", data)
            for at, data in self.datasets.items()
            if self.sliceable and is_worth_a_window(data, SEGMENT_CACHE)
        }
        self._rows = _RowSender(arrays, workers) if arrays else None
        return {at: RowWindow(at) for at in arrays}

    def start(self, sender: Sender) -> None:
        """Get ready for the first chunk. The task has been pickled."""

    def has_only_small_items(self) -> bool:
        """Return whether the items are known to be numbers or short strings."""
        columns = (column for column in self._columns if type(column) is not range)
        return self.sliceable and all(
            type(item) in ATOMS and sys.getsizeof(item) < _SMALL_ITEM
            for column in columns
            for item in column[: self.length]
        )

    def sliced_items(self) -> Iterator[Any]:
        """Return a new iterator over the items of a sliceable feed."""
        return zip(*self._columns, strict=False) if self.star else iter(self._columns[0])

    def enumerated(self) -> Iterator[tuple[int, Any]]:
        """Return the items with their indices, for a run that takes no chunks."""
        return enumerate(self.items)

    def take(self, most: int, sender: Sender) -> Chunk | None:
        """Return the next chunk, of at most ``most`` items, or None if there is none."""
        if self.exhausted:
            return None
        if not sender.frozen:
            sender.captured.record_early()
        if self.sliceable:
            chunk = self._slice(most)
        else:
            chunk = self._read(most) if self.packs_together else self._read_and_pack(most, sender)
        self.taken = chunk.end
        return chunk if chunk.items else None

    def close(self) -> None:
        """Let go of the input, because the run has ended."""

    def _slice(self, most: int) -> Chunk:
        parts = [column[self.taken : self.taken + most] for column in self._columns]
        chunk = Chunk(self.taken, list(zip(*parts, strict=False)) if self.star else parts[0])
        # A range can be too long for `len`.
        self.exhausted = not all(column[chunk.end : chunk.end + 1] for column in self._columns)
        return chunk

    def _read(self, most: int) -> Chunk:
        items: list[Any] = []
        try:
            items.extend(itertools.islice(self.items, most))
        except Exception as error:
            self.error = error
        self.exhausted = len(items) < most
        return Chunk(self.taken, items)

    def _read_and_pack(self, most: int, sender: Sender) -> Chunk:
        """Read from an iterator. It may reuse one object, so each item is pickled as it comes."""
        begun, self._begun_batch = self._begun_batch or Chunk(self.taken, []), None
        items = list(begun.items)
        chunk = Chunk(self.taken, items, begun.snapshots)
        clock = time.perf_counter
        deadline, nbytes, handles = clock() + _READ_SECONDS, 0, 0
        try:
            for item in itertools.islice(self.items, most - len(items)):
                kind = type(item)
                if kind is bytes or kind is str:
                    nbytes += len(item)
                elif kind not in ATOMS and not _is_flat_tuple(item):
                    index = self.taken + len(items)
                    try:
                        only, inline = range(index, index + 1), handles >= _BATCH_HANDLES
                        payload = sender.pack(item, "the item", only, inline=inline)
                        chunk.snapshots[index] = payload
                        nbytes, handles = nbytes + payload.nbytes, handles + len(payload.handles)
                        if payload.nbytes > _LARGE_ITEM:
                            self._note_large_item()
                    except TransferError as error:
                        chunk.snapshots[index] = error
                items.append(item)
                is_full = nbytes > CHUNK_BYTES or handles >= _CHUNK_HANDLES or clock() > deadline
                if is_full and len(items) % self.items_per_call == 0:
                    return chunk
        except NoItemYet:
            cut = chunk.end - len(items) % self.items_per_call
            self._begun_batch = chunk.part(cut, chunk.end)
            return chunk.part(chunk.start, cut)
        except Exception as error:
            self.error = error
        self.exhausted = len(items) < most
        return chunk

    def _note_large_item(self) -> None:
        """Pickle the later items together, if reading them cannot change the earlier ones."""
        if not self._has_checked_input:
            self._has_checked_input = True
            # A generator that has begun may have nothing left to run but a plain loop.
            self.packs_together = self.runs_no_code or input_survey.runs_no_code(self.items)

    def whole_calls(self, count: float) -> int:
        """Round a number of items up to a whole number of calls."""
        return math.ceil(count / self.items_per_call) * self.items_per_call

    def call_range(self, chunk: Chunk, index: int) -> range:
        """Return the indices of the chunk's items that go to one call with the one at ``index``."""
        start = index - (index - chunk.start) % self.items_per_call
        return range(start, min(chunk.end, start + self.items_per_call))

    def name_call(self, chunk: Chunk, index: int) -> str:
        """Return what messages call the item at ``index``, or the batch that has it."""
        call = self.call_range(chunk, index)
        first = self.name(call[0], chunk.item(call[0]))
        if len(call) == 1:
            return first
        return f"the batch from {first} to {self.name(call[-1], chunk.item(call[-1]))}"

    def name_quickly(self, chunk: Chunk, index: int) -> str:
        """Do as `name_call` does, but leave out a value that could be slow to show."""
        item = chunk.item(index)
        is_plain = type(item) in ATOMS or _is_flat_tuple(item) or isinstance(item, os.PathLike)
        return self.name_call(chunk, index) if is_plain else f"item {index}"

    def name_several(self, noun: str, indices: list[int]) -> str:
        """Return what messages call the items at these indices, such as ``items 2-4, 9``."""
        if not self.name_of_index:
            return units.numbered(noun, indices)
        more = f" and {len(indices) - 3:,} more" if len(indices) > 3 else ""
        return ", ".join(map(self.name_of_index, indices[:3])) + more

    def name(self, index: int, item: Any) -> str:
        """Return what messages call an item, such as ``item 7 ('scans/007.tif')``."""
        if self.name_of_index:
            return self.name_of_index(index)
        arguments = item if self.star else [item]
        values = [value for at, value in enumerate(arguments) if at not in self.datasets]
        if not values or (len(values) == 1 and type(values[0]) is int and values[0] == index):
            return f"item {index}"
        try:
            return f"item {index} ({', '.join(map(brief, values))})"
        except Exception:
            return f"item {index}"


def _length(columns: list[Any]) -> int | None:
    """Return the number of items if the inputs know it. Only slicing relies on its being true."""
    try:
        return min(map(len, columns))
    except (TypeError, OverflowError):
        return None
