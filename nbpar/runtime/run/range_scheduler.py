"""This is the scheduling policy for items that are cheap only after the item before them.

Each worker works through a range of its own, in chunks of the usual length. One that has finished
takes over the second half of the longest range that is left.
"""

from .chunk import Chunk
from .item_scheduler import ItemScheduler
from .worker_handle import Phase, WorkerHandle

#: A range is divided only if it has this many items, since a new start costs about one.
_WORTH_DIVIDING = 3


class RangeScheduler(ItemScheduler):
    """This takes all of the feed's items at once, so they must fit in memory."""

    _ranges: dict[int, Chunk]
    _unowned: list[Chunk] | None = None

    def _fresh_chunk(self, handle: WorkerHandle, size: int) -> Chunk | None:
        if self._unowned is None:
            self._ranges, self._unowned = {}, self._divide_feed()
        own = self._ranges.pop(handle.rank, None) or self._new_range()
        if own is None or own.start >= self._stop:
            return None
        if (cut := own.start + size) < own.end:
            self._ranges[handle.rank] = own.part(cut, own.end)
        return own.part(own.start, min(cut, own.end))

    def _divide_feed(self) -> list[Chunk]:
        """Return the items as ranges, each at most a worker's share."""
        whole: list[Chunk] = []
        while chunk := self.feed.take(self.feed.length or 1 << 20, self._workers.sender):
            if whole and whole[-1].end == chunk.start:
                chunk = Chunk.joined([whole.pop(), chunk])
            whole.append(chunk)
        share = -(-sum(len(each.items) for each in whole) // self._workers.size)
        starts = ((each, at) for each in whole for at in range(each.start, each.end, share))
        return [each.part(at, min(at + share, each.end)) for each, at in starts]

    def _new_range(self) -> Chunk | None:
        if self._unowned:
            return self._unowned.pop(0)
        busy = {handle.rank for handle in self._workers.having(Phase.BUSY, Phase.IDLE)}
        if lost := self._ranges.keys() - busy:
            return self._ranges.pop(min(lost))
        sizes = {rank: len(each.items) for rank, each in self._ranges.items()}
        if max(sizes.values(), default=0) < _WORTH_DIVIDING:
            return None
        longest = self._ranges[rank := max(sizes, key=sizes.__getitem__)]
        middle = (longest.start + longest.end + 1) // 2
        self._ranges[rank] = longest.part(longest.start, middle)
        return longest.part(middle, longest.end)

    def _has_fresh_items(self) -> bool:
        return self._unowned is None or bool(self._unowned or self._ranges)
