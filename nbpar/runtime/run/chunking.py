"""Cuts the inputs of a map into chunks."""

from __future__ import annotations

import itertools
import reprlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nbpar.errors import TransferError
from nbpar.transfer.code.variables import ATOMS
from nbpar.transfer.objects.type_checks import is_dataset
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender

_SLICEABLE = (list, tuple, range)
#: Limits on one chunk: seconds to draw it from an iterator, its bytes, and its segments.
_DRAW_TIME = 0.02
CHUNK_BYTES = 16 << 20
_CHUNK_HANDLES = 4


@dataclass(slots=True, eq=False)
class Chunk:
    start: int
    items: Sequence[Any]
    #: Items that were pickled as they were drawn, or the reason why they could not be.
    snapshots: dict[int, Payload | TransferError] = field(default_factory=dict)

    @property
    def end(self) -> int:
        return self.start + len(self.items)

    def part(self, start: int, end: int) -> Chunk:
        snapshots = {i: s for i, s in self.snapshots.items() if start <= i < end}
        return Chunk(start, self.items[start - self.start : end - self.start], snapshots)

    def pack(self, sender: Sender) -> list[Payload]:
        """The items, with None in the place of each snapshot, and then the snapshots."""
        items, snapshots = self.items, []
        if self.snapshots:
            items = [None if i in self.snapshots else v for i, v in enumerate(items, self.start)]
            for snapshot in self.snapshots.values():
                if isinstance(snapshot, TransferError):
                    raise snapshot
                snapshots.append(snapshot)
        return [sender.pack(items, "the item", range(self.start, self.end)), *snapshots]


def _brief(item: Any) -> str:
    shape = getattr(item, "shape", None)
    if isinstance(shape, tuple) and shape:
        return f"{type(item).__name__} of shape {tuple(shape)}"
    shortener = reprlib.Repr()
    shortener.maxstring = shortener.maxother = 70
    text = " ".join(shortener.repr(item).split())
    return text if len(text) <= 100 else f"{text[:97]}..."


class Feed:
    """The items of one or more inputs, zipped. A dataset's items are its indices."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        self.datasets = {at: source for at, source in enumerate(inputs) if is_dataset(source)}
        self.star = len(inputs) > 1
        columns = [range(len(s)) if at in self.datasets else s for at, s in enumerate(inputs)]
        self.sliceable = all(type(column) in _SLICEABLE for column in columns)
        self._columns = columns
        self.items: Iterator[Any] = zip(*columns, strict=False) if self.star else iter(columns[0])
        self.length = _length(columns)
        self.drawn = 0
        self.exhausted = self.sliceable and self.length == 0
        #: What the input raised when the next item was asked for.
        self.error: Exception | None = None
        #: The stretches of items that were passed over, from first index to end.
        self.skipped: dict[int, int] = {}

    def sliced_items(self) -> Iterator[Any]:
        """A fresh pass over the items of a sliceable feed."""
        return zip(*self._columns, strict=False) if self.star else iter(self._columns[0])

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if self.exhausted:
            return None
        chunk = self._slice(most) if self.sliceable else self._draw(most, sender)
        self.drawn = chunk.end
        return chunk if chunk.items else None

    def _slice(self, most: int) -> Chunk:
        parts = [column[self.drawn : self.drawn + most] for column in self._columns]
        chunk = Chunk(self.drawn, list(zip(*parts, strict=False)) if self.star else parts[0])
        self.exhausted = chunk.end >= min(map(len, self._columns))
        return chunk

    def _draw(self, most: int, sender: Sender) -> Chunk:
        """An iterator may refill one object for every item, so each is pickled as it comes."""
        items: list[Any] = []
        chunk = Chunk(self.drawn, items)
        deadline, nbytes, handles = time.perf_counter() + _DRAW_TIME, 0, 0
        try:
            for item in itertools.islice(self.items, most):
                kind = type(item)
                if kind is bytes or kind is str:
                    nbytes += len(item)
                elif kind not in ATOMS and not (
                    kind is tuple and ATOMS.issuperset(map(type, item))
                ):
                    index = self.drawn + len(items)
                    try:
                        payload = chunk.snapshots[index] = sender.pack(
                            item, "the item", range(index, index + 1)
                        )
                        nbytes, handles = nbytes + payload.nbytes, handles + len(payload.handles)
                    except TransferError as error:
                        chunk.snapshots[index] = error
                items.append(item)
                if (
                    time.perf_counter() > deadline
                    or nbytes > CHUNK_BYTES
                    or handles >= _CHUNK_HANDLES
                ):
                    return chunk
        except Exception as error:
            self.error = error
        self.exhausted = len(items) < most
        return chunk

    def name(self, index: int, item: Any) -> str:
        """``item 7 ('scans/007.tif')``"""
        values = [
            v for at, v in enumerate(item if self.star else [item]) if at not in self.datasets
        ]
        if not values or (len(values) == 1 and type(values[0]) is int and values[0] == index):
            return f"item {index}"
        try:
            return f"item {index} ({', '.join(map(_brief, values))})"
        except Exception:
            return f"item {index}"


def _length(columns: list[Any]) -> int | None:
    """The number of items if the inputs say. Only slicing relies on it."""
    try:
        return min(map(len, columns))
    except (TypeError, OverflowError):
        return None
