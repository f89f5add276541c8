"""This module remembers what a loop's items were, so that `--resume` can tell if they changed."""

import array
from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.tracking.digests import value_digest
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.objects import is_simple, rough_size

#: Reading more than this many bytes for a digest would delay an error or an interrupt too long.
MOST_BYTES = 256 << 20


def _digest_if_small(dataset: Any) -> bytes:
    return value_digest(dataset, strict=False) if rough_size([dataset]) < MOST_BYTES else b""


class ItemDigests:
    """This takes each digest as late as it can, since most loops never stop."""

    def __init__(self, items: Any, dataset: Any) -> None:
        #: This gives by index the items that stay in memory. The others are in `_streamed`.
        self._items, self._dataset = items, dataset
        self._streamed = array.array("q")
        self.length: int | None = None
        #: These objects are variables of the notebook too, and count by their paths.
        self.shared: ObjectPaths | None = None
        self._before_change: dict[int, int] = {}
        self._at_stop: dict[int, int] = {}
        self._of_dataset = b""

    def _digest(self, item: Any) -> int:
        is_plain = is_simple((item,))
        return hash(repr(item) if is_plain else value_digest(item, self.shared, strict=False))

    def add_streamed(self, item: Any) -> None:
        self._streamed.append(self._digest(item))

    def note_change(self, index: int) -> None:
        if not self._streamed:
            self._before_change[index] = self._digest(self._items[index])

    def note_stop(self, indices: Iterable[int]) -> None:
        if isinstance(self._items, dict) and not self._streamed:
            self._at_stop = {index: self._digest(self._items[index]) for index in indices}
        self._of_dataset = _digest_if_small(self._dataset)

    def of(self, index: int, *, as_left: bool = False) -> int:
        """Return the digest of an item as the loop met it, or ``as_left`` by its iteration."""
        if self._streamed:
            return self._streamed[index]
        if index in self._before_change and not as_left:
            return self._before_change[index]
        return self._at_stop[index] if index in self._at_stop else self._digest(self._items[index])

    def has_dataset(self, dataset: Any) -> bool:
        return self._of_dataset == _digest_if_small(dataset)
