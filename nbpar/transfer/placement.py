"""This module puts the large data of one run's payloads into segments."""

import weakref
from collections import Counter

from nbpar import units
from nbpar.errors import MemoryLimitError, add_note
from .memory.reusable import BATCH_SEGMENTS
from .memory.segment_cache import Place, Segment, SegmentCache
from .memory.views import FOREIGN, Region


class Placement:
    """This serves one sender. ``limit`` bounds the bytes that one payload may share."""

    def __init__(self, cache: SegmentCache, limit: int | None) -> None:
        self._cache, self._limit = cache, limit
        self._segments_sent: weakref.WeakSet[Segment] = weakref.WeakSet()
        #: This stands for the run in the cache, which must not keep the run's data alive.
        self._epoch = object()
        #: So many bytes of the latest payload were in segments that an earlier one had used.
        self.reused_bytes = 0

    def place(self, least: int, regions: list[Region], *, frozen: bool) -> dict[Region, Place]:
        """Put the regions of ``least`` bytes or more in cached segments, unless they are in one.

        An Arrow table's buffers count together, since a large table may have only small ones.
        """
        lent, foreign = BATCH_SEGMENTS.lend(regions), Counter[int]()
        for region in regions:
            foreign[id(region.view.owner)] += region.size if region.kinds & FOREIGN else 0
        large = (r for r in regions if max(r.size, foreign[id(r.view.owner)]) >= least)
        if not (worth := [region for region in large if region not in lent]):
            return lent
        try:
            if self._limit and (size := sum(region.size for region in worth)) > self._limit:
                raise MemoryLimitError(
                    f"The data is {units.size(size)}, and the run may use {units.size(self._limit)}. "
                    "Nothing was copied.\n  Raise --max-memory (max_memory=), or send a part at a time."
                )
            places = self._cache.place(worth, self._epoch, frozen=frozen)
        except MemoryLimitError as error:
            if (largest := max(worth, key=lambda region: region.size)).view.label:
                add_note(error, f"{units.size(largest.size)} of it is in `{largest.view.label}`.")
            raise
        placed = dict(zip(worth, places, strict=True))
        self.reused_bytes = sum(r.size for r in worth if placed[r].segment in self._segments_sent)
        self._segments_sent.update(place.segment for place in places)
        return lent | placed
