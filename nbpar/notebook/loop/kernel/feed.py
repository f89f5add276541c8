"""This module cuts a loop's items into chunks, and passes over those that are reused."""

import itertools
from collections.abc import Iterable
from typing import Any

from nbpar.runtime.run.chunk import Chunk
from nbpar.runtime.run.feed import Feed
from nbpar.transfer.sender import Sender


class LoopFeed(Feed):
    """This is the feed of a loop. ``drawn`` has the notebook's own items by index."""

    def __init__(self, items: Iterable[Any], drawn: dict[int, Any], *, in_memory: bool) -> None:
        super().__init__([items])
        self._drawn_items = drawn
        self.packs_together = in_memory  # Drawing one such item does not refill another.
        #: These ranges need no worker. They are given in order, as their ends by their starts.
        self.reused: dict[int, int] = {}

    def take(self, most: int, sender: Sender) -> Chunk | None:
        start = self.taken
        while self.taken in self.reused:
            self.taken = self.reused.pop(self.taken)
        if self.taken > start:
            self.skipped[start] = self.taken
            if not self.sliceable:
                next(itertools.islice(self.items, self.taken - start - 1, None))
        return super().take(
            min(most, next(iter(self.reused), most + self.taken) - self.taken), sender
        )

    def name(self, index: int, item: Any) -> str:
        """Describe an item by its own value, and not by what travels in its place."""
        return super().name(index, self._drawn_items.get(index, item))
