"""This is the feed of a background job, whose items must stay as they were when it began.

Other runs pickle an item when a worker is ready for it. By then, later cells could have changed a
job's items, or the variables that its generator reads. So this feed reads all of its input when the
run opens, and keeps copies. Objects that several items share are copied once.
"""

from collections import deque
from collections.abc import Iterator

from nbpar import system, units
from nbpar.errors import MemoryLimitError, TransferError
from nbpar.transfer.sender import Sender
from .chunk import Chunk
from .feed import Feed

#: An iterator is read this many items at a time, with a look at the memory in between.
_READ_AT_ONCE = 100_000


def _copies(chunk: Chunk, sender: Sender) -> Iterator[Chunk]:
    """Yield the chunk in parts that hold copies. An item that cannot be sent keeps its error."""
    try:
        yield Chunk(chunk.start, chunk.copied_items(sender))
    except TransferError as error:
        if len(chunk.items) == 1:
            yield Chunk(chunk.start, chunk.items, {chunk.start: error})
            return
        middle = (chunk.start + chunk.end) // 2
        yield from _copies(chunk.part(chunk.start, middle), sender)
        yield from _copies(chunk.part(middle, chunk.end), sender)


class FrozenFeed(Feed):
    """This gives the items of another feed, as they were when the run opened."""

    def __init__(self, feed: Feed) -> None:
        vars(self).update(vars(feed))
        self._source, self.runs_no_code = feed, True
        self._chunks: deque[Chunk] = deque()

    def start(self, sender: Sender) -> None:
        source, count = self._source, 0
        most = source.whole_calls(source.length or 1 << 62 if source.sliceable else _READ_AT_ONCE)
        while not source.exhausted:
            if chunk := source.take(most, sender):
                count += len(chunk.items)
                self._chunks.append(Chunk.joined(list(_copies(chunk, sender))))
                if not source.sliceable:
                    _require_room(count)
        self.length, self.error, self.exhausted = count, source.error, not self._chunks

    def take(self, most: int, sender: Sender) -> Chunk | None:
        if not self._chunks:
            return None
        first = self._chunks[0]
        start = max(self.taken, first.start)
        self.taken = min(first.end, start + most)
        if self.taken == first.end:
            self._chunks.popleft()
        self.exhausted = not self._chunks
        return first.part(start, self.taken)


def _require_room(count: int) -> None:
    if system.memory().spare < 0:
        raise MemoryLimitError(
            "A background job reads all of its items when it starts, and memory ran out after "
            f"{units.count(count, 'item')}.\n"
            "  Pass paths or indices as the items, and let the function load its own data."
        )
