"""A pickled object on its way: a little data, and handles to the segments with the rest."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar import system
from nbpar.system.address import address_of, borrow

from .memory import shared_heap
from .memory.mappings import count_mapping, may_map
from .memory.mappings import live_mappings as live_mappings
from .memory.segment_cache import Place, Segment, fill
from .memory.views import LENT, SMALL, Position, Region, View, plan

#: Up to this size, copying through the channel is faster than making a segment.
INLINE = 128 << 10

#: Bytes; a segment's number with an offset and size in it; or memory that is shared for good.
Block = bytes | bytearray | tuple[int, int, int] | shared_heap.SharedRef
Keeper = Callable[[list[Region]], dict[Region, Place]]


@dataclass(slots=True)
class Payload:
    stream: Block
    table: Block = b""
    #: The sizes of the segments, which are the last of the handles.
    segments: list[int] = field(default_factory=list)
    handles: list[system.Handle] = field(default_factory=list)
    nbytes: int = 0
    #: Objects that must outlive the trip.
    keep: object = None

    def wire(self) -> tuple[Any, ...]:
        return self.stream, self.table, self.segments, len(self.handles), self.nbytes

    @classmethod
    def from_wire(cls, wire: tuple[Any, ...], handles: list[system.Handle]) -> Payload:
        """Takes its own handles off the front of ``handles``."""
        stream, table, segments, count, nbytes = wire
        payload = cls(stream, table, segments, handles[:count], nbytes)
        del handles[:count]
        return payload


class _Landing(NamedTuple):
    """A region's row in the table."""

    block: Block
    kinds: int
    views: int
    label: str


def wrap(
    stream: memoryview,
    views: list[View],
    buffers: list[int],
    handles: list[system.Handle],
    keeper: Keeper | None,
) -> tuple[Payload, list[Region]]:
    """Make a payload. ``keeper`` places those regions that are worth reusing."""
    regions, positions = _plan(views)
    copied = [region for region in regions if not region.kinds & LENT]
    lent = [(region.address, region.size) for region in regions[len(copied) :]]
    loans, leases = shared_heap.lend(lent, len(handles))
    large = [region for region in copied if region.size > SMALL]
    places = keeper(large) if keeper and large else {}
    loose = [region for region in large if region not in places]
    if sum(region.size for region in loose) > INLINE:
        places.update(zip(loose, fill([(r.address, r.size) for r in loose]), strict=True))
    numbers: dict[Segment, int] = {}

    def located(place: Place, size: int) -> Block:
        return numbers.setdefault(place.segment, len(numbers)), place.offset, size

    def carried(data: memoryview | bytes) -> Block:
        if len(data) <= INLINE:
            return bytes(data)
        return located(fill([(address_of(data), len(data))])[0], len(data))

    rows: list[tuple[Block, int, int, str]] = [
        (
            located(places[r], r.size) if r in places else bytearray(borrow(r.address, r.size)),
            r.kinds,
            r.views,
            r.view.label,
        )
        for r in copied
    ]
    rows += [
        (loan, r.kinds, r.views, r.view.label)
        for loan, r in zip(loans, regions[len(copied) :], strict=True)
    ]
    payload = Payload(carried(stream), nbytes=len(stream) + sum(r.size for r in copied))
    if rows:
        payload.table = carried(pickle.dumps((rows, positions, buffers), 5))
    payload.segments = [segment.size for segment in numbers]
    payload.handles = handles + leases + [segment.handle for segment in numbers]
    return payload, regions


def _plan(views: list[View]) -> tuple[list[Region], list[tuple[int, int, bool]]]:
    """As `plan`, with the regions that are already shared last. Those go whole, at no cost."""
    spans = {view: span for view in views if (span := shared_heap.span_of(view))}
    if not spans:
        return plan(views)
    regions, positions = plan(others := [view for view in views if view not in spans])
    found = dict(zip(others, positions, strict=True))
    numbers: dict[tuple[int, int], int] = {}
    for view, span in spans.items():
        if span not in numbers:
            numbers[span] = len(regions)
            regions.append(Region(*span, view, LENT, 0))
        found[view] = numbers[span], view.first - span[0], False
    return regions, [found[view] for view in views]


def move(
    stream: memoryview, views: list[View], buffers: list[int], handles: list[system.Handle]
) -> Payload:
    """A payload whose regions have all been put in memory that is shared for good."""
    regions, positions = _plan(views)
    fresh = shared_heap.copy_in([(r.address, r.size) for r in regions if not r.kinds & LENT])
    spans = [(address_of(memory), len(memory)) for memory in fresh]
    spans += [(region.address, region.size) for region in regions[len(fresh) :]]
    loans, leases = shared_heap.lend(spans, len(handles))
    table = pickle.dumps(([(loan, LENT, 0, "") for loan in loans], positions, buffers), 5)
    return Payload(bytes(stream), table, handles=handles + leases, keep=fresh)


class MappedSegment(NamedTuple):
    private: memoryview
    pristine: memoryview
    #: The label, offset and size of each region.
    regions: list[tuple[str, int, int]]


class Unpacker:
    """One payload being opened. The rebuild functions reach it through `current_unpacker`."""

    def __init__(
        self, payload: Payload, receiver: Any, copies: dict[int, memoryview] | None = None
    ) -> None:
        """With ``copies``, shared arrays arrive copy-on-write, on these mappings of their blocks."""
        self.receiver, self._copies = receiver, copies
        self._isolated: dict[int, MappedSegment] = {}
        self.handles = payload.handles
        self.segments = payload.handles[len(payload.handles) - len(payload.segments) :]
        self.mappings = [
            count_mapping(system.map_segment(handle, size, "private"))
            for handle, size in zip(self.segments, payload.segments, strict=True)
        ]
        self._copies_out = not may_map()
        self._stream = payload.stream
        table: list[list[Any]] = [[], [], []]
        if payload.table:
            table = pickle.loads(self._read(payload.table))
        self._rows, self._positions, self._buffers = table
        self._memory: dict[int, memoryview | bytearray] = {}
        #: What was built on a region, for the next view of it.
        self.storages: dict[object, Any] = {}

    def load(self) -> Any:
        reset = current_unpacker.set(self)
        try:
            return pickle.loads(self._read(self._stream), buffers=self._foreign_buffers())
        finally:
            current_unpacker.reset(reset)

    def locate(
        self, view: int, *, writable: bool = True
    ) -> tuple[Position, _Landing, memoryview | bytearray]:
        position = Position(*self._positions[view])
        landing = _Landing(*self._rows[position.region])
        if writable and self._copies is not None and landing.kinds & LENT:
            copy = self._isolate(self._read(landing.block), landing.label, self._copies)
            return position, landing._replace(kinds=0), copy
        if position.region not in self._memory:
            memory = self._read(landing.block)
            if self._copies_out and isinstance(landing.block, tuple):
                memory = bytearray(memory)
            self._memory[position.region] = memory
        return position, landing, self._memory[position.region]

    def _isolate(self, memory: memoryview, label: str, copies: dict[int, memoryview]) -> memoryview:
        block = shared_heap.whole_block(memory)
        if (start := address_of(block)) not in copies:
            copy = shared_heap.private_view(block)
            assert copy is not None
            copies[start] = copy
        offset = address_of(memory) - start
        regions = self._isolated.setdefault(start, MappedSegment(copies[start], block, [])).regions
        if (region := (label, offset, len(memory))) not in regions[-1:]:
            regions.append(region)
        return copies[start][offset : offset + len(memory)]

    def mapped(self) -> list[MappedSegment]:
        """The segments that hold regions. They can be compared later with no descriptor open."""
        regions: dict[int, list[tuple[str, int, int]]] = {}
        for block, _, _, label in self._rows:
            if isinstance(block, tuple):
                regions.setdefault(block[0], []).append((label, *block[1:]))
        return [*self._isolated.values()] + [
            MappedSegment(
                view := self.mappings[at],
                system.map_segment(self.segments[at], len(view), "read"),
                found,
            )
            for at, found in regions.items()
        ]

    def _foreign_buffers(self) -> Any:
        for view, size in zip(self._buffers[::2], self._buffers[1::2], strict=True):
            position, _, memory = self.locate(view, writable=False)
            yield memoryview(memory)[position.offset : position.offset + size]

    def _read(self, block: Block) -> Any:
        if isinstance(block, tuple):
            segment, offset, size = block
            return self.mappings[segment][offset : offset + size]
        if isinstance(block, shared_heap.SharedRef):
            return block.attach(self.handles[block.lease])
        return block


current_unpacker: ContextVar[Unpacker] = ContextVar("arriving")
