"""This module defines a chunk, the unit in which items go to a worker."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from nbpar.errors import TransferError
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender


@dataclass(slots=True, eq=False)
class Chunk:
    """This is a list of consecutive items that go to one worker in one message."""

    start: int
    items: Sequence[Any]
    #: By index, the items that were pickled as they were read, or why they could not be.
    snapshots: dict[int, Payload | TransferError] = field(default_factory=dict)
    #: How often the first item has failed before.
    tries: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.items)

    def item(self, index: int) -> Any:
        return self.items[index - self.start]

    def part(self, start: int, end: int) -> Chunk:
        snapshots = {i: s for i, s in self.snapshots.items() if start <= i < end}
        return Chunk(start, self.items[start - self.start : end - self.start], snapshots)

    @staticmethod
    def joined(parts: Sequence[Chunk]) -> Chunk:
        """Return consecutive chunks as one."""
        if len(parts) == 1:
            return parts[0]
        snapshots = {index: each for part in parts for index, each in part.snapshots.items()}
        return Chunk(parts[0].start, [item for part in parts for item in part.items], snapshots)

    def pack(self, sender: Sender) -> list[Payload]:
        """Pickle the items, with None in the place of each snapshot, and append the snapshots."""
        items, snapshots = self.items, []
        if self.snapshots:
            items = [None if i in self.snapshots else v for i, v in enumerate(items, self.start)]
            for snapshot in self.snapshots.values():
                if isinstance(snapshot, TransferError):
                    raise snapshot
                snapshots.append(snapshot)
        return [sender.pack(items, "the item", range(self.start, self.end)), *snapshots]

    def copied_items(self, sender: Sender) -> Sequence[Any]:
        """Return copies of the items, as a worker would get them. May raise `TransferError`."""
        items, *copies = map(sender.open_own, self.pack(sender))
        for index, item in zip(self.snapshots, copies, strict=True):
            items[index - self.start] = item
        copied: Sequence[Any] = items
        return copied
