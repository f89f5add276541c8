"""This module lets a stream of large messages use the same few segments over and over.

Most of the cost of a new segment is in getting its pages from the system. So the sender of a loader's
batches, or of an array's rows, keeps its segments mapped and only *lends* them. The first byte of a
segment says whether it is lent. The receiver clears that byte when its last view of the segment is
gone, so a batch that the user keeps is never overwritten.

A segment that does not come back is simply forgotten by the sender, and is then like any other.
"""

import ctypes
import threading
import weakref
from dataclasses import dataclass

from nbpar import system
from nbpar.system.address import Piece, address_of, in_slices, owned_view
from .segment_cache import Place, Segment, require_room
from .views import ALIGNMENT, Region

#: Data is worth a reusable segment from this size on. It starts at this offset.
LEAST, _START = 1 << 20, 4096
#: Each segment that the sender remembers holds a descriptor.
_MOST_SEGMENTS = 16


@dataclass(eq=False)
class _Reusable:
    segment: Segment
    memory: memoryview
    #: Whether code in this process is using it, and whether its present contents have been sent.
    is_held: bool = True
    was_sent: bool = False

    @property
    def is_free(self) -> bool:
        return not (self.is_held or self.memory[0])

    def release(self) -> None:
        self.is_held = False

    def lend(self, offset: int) -> Place:
        self.memory[0], self.was_sent = 1, True
        return Place(self.segment, offset)


class ReusableSegments:
    """This is one sender's set of segments."""

    def __init__(self, most: int = _MOST_SEGMENTS) -> None:
        self._all: list[_Reusable] = []
        self._most, self._lock = most, threading.Lock()

    def _take(self, nbytes: int) -> _Reusable:
        size = _START + nbytes
        with self._lock:
            free = [each for each in self._all if each.is_free]
            fitting = (each for each in free if size <= each.segment.size <= 4 * size)
            if found := next(fitting, None):
                found.is_held, found.was_sent = True, False
                return found
            if free or len(self._all) >= self._most:
                self._all.remove((free or self._all)[0])
            self._all.append(new := _new_segment(size + size // 64))
            return new

    def allocate(self, nbytes: int) -> memoryview:
        """Return memory that can later be sent without a copy, by `lend`."""
        taken = self._take(nbytes)
        return owned_view(address_of(taken.memory) + _START, nbytes, taken.release)

    def lend(self, regions: list[Region]) -> dict[Region, Place]:
        """Return the places of those regions that are in memory from `allocate`, and not yet sent."""
        places = {}
        for each in [each for each in self._all if each.is_held and not each.was_sent]:
            start = address_of(each.memory)
            for region in regions:
                if 0 <= region.address - start < each.segment.size:
                    places[region] = each.lend(region.address - start)
        return places

    def lend_copies(self, regions: list[Region]) -> dict[Region, Place]:
        """Copy the large regions into reusable segments, and return their places."""
        return {region: self._lend_copy(region) for region in regions if region.size >= LEAST}

    def _lend_copy(self, region: Region) -> Place:
        taken, offset = self._take(region.size + ALIGNMENT), _START + region.address % ALIGNMENT
        start, piece = address_of(taken.memory), Piece(offset, region.address, region.size)
        in_slices(
            lambda part: ctypes.memmove(start + part.offset, part.address, part.size), [piece]
        )
        place = taken.lend(offset)
        taken.release()
        return place


def _new_segment(size: int) -> _Reusable:
    require_room(size)
    segment, zeros = Segment(system.create_segment(size), size, is_lent=True), bytes(size)
    # If there is no room, this raises an error. A write through the mapping would crash.
    system.write_segment(segment.handle, size, [Piece(0, address_of(zeros), size)])
    return _Reusable(segment, system.map_segment(segment.handle, size, "shared"))


class _Forks:
    """This counts the forks of this process. A forked copy may read a batch for as long as it likes."""

    count = 0

    @classmethod
    def note(cls) -> None:
        cls.count += 1


def give_back_after(mapping: memoryview, handle: system.Handle) -> None:
    """Have the receiver return a lent segment once this mapping of it has ended."""
    first_page, forks = system.map_segment(handle, _START, "shared"), _Forks.count

    def give_back() -> None:
        if _Forks.count == forks:
            first_page[0] = 0

    weakref.finalize(mapping.obj, give_back).atexit = False


#: A DataLoader's worker makes its batches in these.
BATCH_SEGMENTS = ReusableSegments()
system.before_fork(_Forks.note)
system.after_fork(lambda: ReusableSegments.__init__(BATCH_SEGMENTS))
