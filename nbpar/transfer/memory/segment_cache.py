"""This module copies data into segments, and reuses a segment while its data is unchanged.

A notebook sends the same large arrays in cell after cell, and comparing bytes is cheaper than
copying them. So the cache remembers where it put each storage's bytes, under the storage's id and
with a weak reference to it. An array can change in place without a trace, so the id only finds a
candidate: the segment is reused after its bytes compare equal. A segment never changes, because
workers may still have it mapped.

The price is a second copy of the data for as long as the original lives. A storage that allows no
weak reference is copied on every use. For Arrow's buffers, the table or frame that holds them takes
the place of the storage (`reducers.arrow`).
"""

import functools
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nbpar import system, units
from nbpar.errors import MemoryLimitError
from nbpar.system.address import Piece, address_of, equal
from nbpar.system.capacity import disk_for_segments
from .views import ALIGNMENT, FOREIGN, Region

#: Each kept segment holds a descriptor, so only the largest are kept.
_KEPT = 32
#: The largest few regions get a segment each, so that each is freed as soon as its data is.
_ALONE = 8
_ALONE_SIZE = 16 << 20
#: A kept segment is dropped when less than this share of it still has a live original.
_LIVE_SHARE = 0.75


@dataclass(eq=False)
class Segment:
    """This is a piece of shared memory that never changes once it is filled."""

    handle: system.Handle
    size: int
    live: int = 0  # This many of its bytes still have an original, in the storages `owners`.
    owners: set[int] = field(default_factory=set)
    #: Whether it is one of the few that do change, once the receiver is done with it (`reusable`).
    is_lent: bool = False


class Place(NamedTuple):
    """This is the place of a region in a segment."""

    segment: Segment
    offset: int


def require_room(nbytes: int) -> None:
    """Raise if the data does not fit. Filling a segment past the limit would kill the kernel."""
    if nbytes < _ALONE_SIZE:
        return
    if (disk := disk_for_segments()) is not None:
        if nbytes > disk:
            raise MemoryLimitError(
                f"{units.size(nbytes)} of data does not fit in shared memory, which is on the disk here: "
                f"{units.size(disk)} can be used. Nothing was copied.\n"
                "  Free some disk space, or send a part at a time."
            )
    elif nbytes > (memory := system.memory()).spare:
        raise MemoryLimitError(
            f"{units.size(nbytes)} of data does not fit in shared memory: {units.size(max(0, memory.spare))} "
            f"is left of the {memory.source}'s {units.size(memory.limit)}. Nothing was copied.\n"
            "  Delete variables that you no longer need, or send a part at a time."
        )


def fill(
    blocks: Sequence[tuple[int, int]], most_alone: int = _ALONE, alone_size: int = _ALONE_SIZE
) -> list[Place]:
    """Copy blocks, given as address and size, into new segments. The largest get one each."""
    require_room(sum(size for _, size in blocks))
    large = [i for i, (_, size) in enumerate(blocks) if size >= alone_size]
    alone = set(sorted(large, key=lambda i: -blocks[i][1])[:most_alone])
    groups = [[i] for i in alone] + [[i for i in range(len(blocks)) if i not in alone]]
    places: dict[int, Place] = {}
    for group in filter(None, groups):
        pieces, end = [], 0
        for i in group:
            address, size = blocks[i]
            end += (address - end) % ALIGNMENT  # SIMD code may round by alignment, so keep it.
            pieces.append(Piece(end, address, size))
            end += size
        segment = Segment(system.create_segment(end), end)
        system.write_segment(segment.handle, end, pieces)
        places.update((i, Place(segment, p.offset)) for i, p in zip(group, pieces, strict=True))
    return [places[i] for i in range(len(blocks))]


@dataclass(slots=True)
class _Owner:
    """This is a storage with copies in segments. Each is found by its tag, offset and size."""

    reference: object
    epoch: object
    copies: dict[tuple[int, int, int], Place]


def _key(region: Region) -> tuple[int, int, int]:
    return region.view.tag, region.address - region.view.base, region.size


class SegmentCache:
    """This keeps the segments of earlier transfers, and finds each by the storage it copies."""

    def __init__(self) -> None:
        self._owners: dict[int, _Owner] = {}
        self._segments: set[Segment] = set()
        self._dead: deque[int] = deque()
        self._lock = threading.Lock()

    def place(self, regions: list[Region], epoch: object, *, frozen: bool) -> list[Place]:
        """Return where each region is in a segment, after copying those that are new or changed.

        ``epoch`` identifies the run. ``frozen`` says that no user code has run since it began.
        """
        try:
            with self._lock:
                self._forget_dead()
                return self._place(regions, epoch, frozen)
        except BaseException:
            self.clear()  # An interrupt can land between any two lines of the bookkeeping.
            raise
        finally:
            self._forget_dead_if_unlocked()

    def has_copy_of(self, storage: object) -> bool:
        return id(storage) in self._owners

    def sizes(self) -> list[int]:
        return [segment.size for segment in list(self._segments)]

    def clear(self) -> None:
        with self._lock:
            self._owners, self._segments = {}, set()

    def _place(self, regions: list[Region], epoch: object, frozen: bool) -> list[Place]:
        self._drop_outdated(regions, epoch, frozen)
        places = [self._find(region) for region in regions]
        missing = [i for i, place in enumerate(places) if place is None]
        fresh = fill([(regions[i].address, regions[i].size) for i in missing])
        for i, place in zip(missing, fresh, strict=True):
            places[i] = place
            self._remember(regions[i], place, epoch)
        for segment in {place.segment for place in fresh}:
            self._drop_if_mostly_dead(segment)
        for segment in sorted(self._segments, key=lambda s: -s.size)[_KEPT:]:
            self._drop(segment)
        return [place for place in places if place]

    def _find(self, region: Region) -> Place | None:
        owner = self._owners.get(id(region.view.owner))
        return owner.copies.get(_key(region)) if owner else None

    def _drop_outdated(self, regions: list[Region], epoch: object, frozen: bool) -> None:
        """Forget changed data before its new copy is made, so that memory holds only one."""
        mapped: dict[Segment, tuple[memoryview, int]] = {}
        current: dict[int, dict[tuple[int, int, int], bool]] = {}
        for region in regions:
            if not (place := self._find(region)):
                continue
            cached = self._owners[ident := id(region.view.owner)]
            same = frozen and cached.epoch is epoch and len(cached.copies) == 1
            # A foreign buffer is known only by its number among its owner's, and may be another.
            if not same or region.kinds & FOREIGN:
                if (segment := place.segment) not in mapped:
                    view = system.map_segment(segment.handle, segment.size, "read")
                    mapped[segment] = view, address_of(view)
                same = equal(mapped[segment][1] + place.offset, region.address, region.size)
            verdicts = current.setdefault(ident, {})
            verdicts[_key(region)] = same and verdicts.get(_key(region), True)
        touched = set()
        for ident in {id(region.view.owner) for region in regions} & self._owners.keys():
            owner, verdicts = self._owners[ident], current.get(ident, {})
            # Slices from earlier runs go too, or a sliding window would pile them up.
            for key in [k for k in owner.copies if not verdicts.get(k, owner.epoch is epoch)]:
                segment = owner.copies.pop(key).segment
                segment.live -= key[2]
                touched.add(segment)
            owner.epoch = epoch
        for segment in touched:
            self._drop_if_mostly_dead(segment)

    def _remember(self, region: Region, place: Place, epoch: object) -> None:
        ident = id(region.view.owner)
        if ident not in self._owners:
            try:
                reference = weakref.ref(region.view.owner, functools.partial(self._died, ident))
            except TypeError:
                return
            self._owners[ident] = _Owner(reference, epoch, {})
        self._owners[ident].copies[_key(region)] = place
        place.segment.live += region.size
        place.segment.owners.add(ident)
        self._segments.add(place.segment)

    def _drop_if_mostly_dead(self, segment: Segment) -> None:
        if segment.live < segment.size * _LIVE_SHARE:
            self._drop(segment)

    def _drop(self, segment: Segment) -> None:
        self._segments.discard(segment)
        while segment.owners:
            if owner := self._owners.get(ident := segment.owners.pop()):
                owner.copies = {k: p for k, p in owner.copies.items() if p.segment is not segment}
                if not owner.copies:
                    del self._owners[ident]

    def _died(self, ident: int, _: object) -> None:
        # The collector may call this in any thread, including one that holds the lock.
        self._dead.append(ident)
        self._forget_dead_if_unlocked()

    def _forget_dead_if_unlocked(self) -> None:
        while self._dead and not self._lock.locked():
            with self._lock:  # After a bare `acquire`, an interrupt could leave it held.
                self._forget_dead()

    def _forget_dead(self) -> None:
        while self._dead:
            if owner := self._owners.pop(self._dead.popleft(), None):
                for key, place in owner.copies.items():
                    place.segment.live -= key[2]
                    self._drop_if_mostly_dead(place.segment)
