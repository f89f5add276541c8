"""This module builds and opens payloads: a pickle, and the segments that hold its large data."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar import system
from nbpar.system.address import address_of, borrow
from .memory import reusable, shared_heap
from .memory.mappings import count_received, may_map
from .memory.segment_cache import Place, Segment, fill
from .memory.views import ALIGNMENT, IN_HEAP, SMALL, Position, Region, View, plan
from .objects.numbering import TableIndex

#: Up to this size, copying through the channel is faster than making a segment.
INLINE = 128 << 10
#: A user may keep one array of a result, which must not keep the others alive. So an array of this
#: size gets a segment to itself, up to this many in a payload, and a smaller one is copied out.
_OWN_SEGMENT, _OWN_SEGMENTS = 512 << 10, 32

#: Data travels as bytes, as a segment's number with an offset and a size, or in the shared heap.
_Data = bytes | bytearray | tuple[int, int, int] | shared_heap.SharedRef
#: A placer puts the regions that are worth reusing into cached segments.
Placer = Callable[[list[Region]], dict[Region, Place]]


@dataclass(slots=True)
class Payload:
    """This is an object in transit. ``stream`` is its pickle, and ``table`` locates its data."""

    stream: _Data
    table: _Data = b""
    #: These are the sizes of the segments, whose handles come last in `handles`.
    segments: list[int] = field(default_factory=list)
    handles: list[system.Handle] = field(default_factory=list)
    nbytes: int = 0
    #: This holds the objects that must stay alive until the payload has arrived.
    keep: object = None
    #: For items, this is the serial number of their `ObjectTable`, which is pickled after them.
    serial: int = 0
    #: For results, this has by key the digest of each object that came from the notebook.
    digests: dict[int, bytes | None] | None = None
    #: These are the numbers of the segments that the sender would like back (`memory.reusable`).
    lent: Sequence[int] = ()
    #: For items, so many of the bytes are in segments that were sent earlier in the run.
    reused_bytes: int = 0
    #: In the sender, these are by device the bytes that the receiver will put on a GPU.
    gpu_bytes: dict[str, int] = field(default_factory=dict)

    def wire(self) -> tuple[Any, ...]:
        more = self.serial, self.digests, self.lent
        return self.stream, self.table, self.segments, len(self.handles), self.nbytes, *more

    @classmethod
    def from_wire(cls, wire: tuple[Any, ...], handles: list[system.Handle]) -> Payload:
        """Rebuild a payload, and remove its handles from the front of ``handles``."""
        stream, table, segments, count, nbytes, *more = wire
        payload = cls(stream, table, segments, handles[:count], nbytes, None, *more)
        del handles[:count]
        return payload


class _RegionRow(NamedTuple):
    """This is a region's row in a payload's table."""

    block: _Data
    kinds: int
    views: int
    label: str


def place_apart(regions: list[Region]) -> dict[Region, Place]:
    """Give each of the largest regions of a result its own segment."""
    large = [region for region in regions if region.size >= _OWN_SEGMENT]
    blocks = [(region.address, region.size) for region in large]
    return dict(zip(large, fill(blocks, _OWN_SEGMENTS, _OWN_SEGMENT), strict=True))


def make_payload(
    stream: memoryview,
    views: list[View],
    buffers: list[int],
    handles: list[system.Handle],
    placer: Placer | None,
    inline: float = INLINE,
) -> tuple[Payload, list[Region]]:
    """Return the payload for a pickle and its views, and the regions that it holds.

    Up to ``inline`` bytes of what the placer leaves go through the channel, with no segment.
    """
    regions, positions = _plan(views)
    copied = [region for region in regions if not region.kinds & IN_HEAP]
    in_heap = [(region.address, region.size) for region in regions[len(copied) :]]
    refs, locks = shared_heap.refs_to(in_heap, len(handles))
    large = [region for region in copied if region.size > SMALL]
    places = placer(large) if placer and large else {}
    loose = [region for region in large if region not in places]
    if sum(region.size for region in loose) > inline:
        places.update(zip(loose, fill([(r.address, r.size) for r in loose]), strict=True))
    numbers: dict[Segment, int] = {}

    def located(place: Place, size: int) -> _Data:
        return numbers.setdefault(place.segment, len(numbers)), place.offset, size

    def carried(data: memoryview | bytes) -> _Data:
        if len(data) <= inline:
            return bytes(data)
        return located(fill([(address_of(data), len(data))])[0], len(data))

    blocks = [
        located(places[r], r.size) if r in places else bytearray(borrow(r.address, r.size))
        for r in copied
    ]
    pairs = zip([*blocks, *refs], regions, strict=True)
    rows = [(block, r.kinds, r.views, r.view.label) for block, r in pairs]
    payload = Payload(carried(stream), nbytes=len(stream) + sum(r.size for r in copied))
    if rows:
        payload.table = carried(pickle.dumps((rows, positions, buffers), 5))
    payload.segments = [segment.size for segment in numbers]
    payload.lent = [number for segment, number in numbers.items() if segment.is_lent]
    payload.handles = handles + locks + [segment.handle for segment in numbers]
    return payload, regions


def _plan(views: list[View]) -> tuple[list[Region], list[tuple[int, int, bool]]]:
    """Do as `plan` does, but put the regions in the shared heap last. They go whole, at no cost."""
    spans = {view: span for view in views if (span := shared_heap.span_of(view))}
    if not spans:
        return plan(views)
    regions, positions = plan(others := [view for view in views if view not in spans])
    found = dict(zip(others, positions, strict=True))
    numbers: dict[tuple[int, int], int] = {}
    for view, span in spans.items():
        if span not in numbers:
            numbers[span] = len(regions)
            regions.append(Region(*span, view, IN_HEAP, 0))
        found[view] = numbers[span], view.first - span[0], False
    return regions, [found[view] for view in views]


def make_heap_payload(
    stream: memoryview, views: list[View], buffers: list[int], handles: list[system.Handle]
) -> Payload:
    """Return a payload whose regions have all been moved into the shared heap."""
    regions, positions = _plan(views)
    fresh = shared_heap.copy_in([(r.address, r.size) for r in regions if not r.kinds & IN_HEAP])
    spans = [(address_of(memory), len(memory)) for memory in fresh]
    spans += [(region.address, region.size) for region in regions[len(fresh) :]]
    refs, locks = shared_heap.refs_to(spans, len(handles))
    table = pickle.dumps(([(ref, IN_HEAP, 0, "") for ref in refs], positions, buffers), 5)
    return Payload(bytes(stream), table, handles=handles + locks, keep=fresh)


class MappedSegment(NamedTuple):
    """This is a segment mapped twice, so that writes to ``private`` show against ``pristine``."""

    private: memoryview
    pristine: memoryview
    #: These are the label, offset and size of each region.
    regions: list[tuple[str, int, int]]


class Endpoint:
    """This is one end of a transfer, as the functions that rebuild a payload's objects see it."""

    #: These say whether a class that arrives again updates the one that is here, and whether the
    #: payloads come from the process that started this one.
    updates_classes = from_starter = False

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace
        #: Both ends have these definitions. A token is an index into them, and is found by id.
        self.known: list[Any] = []
        self.tokens: dict[int, int] = {}
        #: Both ends have these objects, which compare by identity.
        self.captured = TableIndex()
        #: Each is a variable's label, bytes of it on a GPU, and those bytes as they arrived.
        self.gpu_copies: list[tuple[str, Any, Any]] = []

    def add_known(self, definitions: list[Any]) -> None:
        for definition in definitions:
            self.tokens[id(definition)] = len(self.known)
            self.known.append(definition)

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        """Store a `Variable` that has arrived. Here its home can only be a function's globals."""
        if home is not None:
            home[name] = value


class Unpacker:
    """This opens one payload. The rebuild functions reach it through `current_unpacker`.

    With ``copies``, data in the shared heap arrives copy-on-write, on one mapping for each block.
    With ``apart``, no small region keeps a segment alive.
    """

    def __init__(
        self,
        payload: Payload,
        receiver: Endpoint,
        copies: dict[int, memoryview] | None = None,
        *,
        apart: bool = False,
    ) -> None:
        self.receiver, self._copies, self._apart = receiver, copies, apart
        self._isolated: dict[int, MappedSegment] = {}
        self.handles = payload.handles
        self.segments = payload.handles[len(payload.handles) - len(payload.segments) :]
        self.mappings = [
            count_received(system.map_segment(handle, size, "private"))
            for handle, size in zip(self.segments, payload.segments, strict=True)
        ]
        for at in payload.lent:
            reusable.give_back_after(self.mappings[at], self.segments[at])
        self._copies_out = not may_map()
        self._stream = payload.stream
        table: Any = pickle.loads(self._read(payload.table)) if payload.table else ((), (), ())
        self._rows, self._positions, self._buffers = table
        self._memory: dict[int, memoryview | bytearray] = {}
        #: The rebuild functions keep here what they have built, for the next object that shares it.
        self.rebuilt: dict[object, Any] = {}
        #: By key, these objects of the notebook's take the place of a worker's copies.
        self.unchanged: dict[int, Any] = {}

    def load(self) -> Any:
        reset = current_unpacker.set(self)
        try:
            return pickle.loads(self._read(self._stream), buffers=self._foreign_buffers())
        finally:
            current_unpacker.reset(reset)

    def locate(
        self, view: int, *, writable: bool = True
    ) -> tuple[Position, _RegionRow, memoryview | bytearray]:
        """Return a view's position, and the row and the memory of its region."""
        position = Position(*self._positions[view])
        row = _RegionRow(*self._rows[position.region])
        if writable and self._copies is not None and row.kinds & IN_HEAP:
            copy = self._isolate(self._read(row.block), row.label, self._copies)
            return position, row._replace(kinds=0), copy
        if position.region not in self._memory:
            memory = self._read(row.block)
            is_small = self._apart and len(memory) < _OWN_SEGMENT
            if (self._copies_out or is_small) and isinstance(row.block, tuple):
                memory = _aligned_copy(memory)
            self._memory[position.region] = memory
        return position, row, self._memory[position.region]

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
        """Return the segments that hold regions. Comparing them later needs no open descriptor."""
        regions: dict[int, list[tuple[str, int, int]]] = {}
        for block, _, _, label in self._rows:
            if isinstance(block, tuple):
                regions.setdefault(block[0], []).append((label, *block[1:]))
        mapped = list(self._isolated.values())
        for at, found in regions.items():
            pristine = system.map_segment(self.segments[at], len(self.mappings[at]), "read")
            mapped.append(MappedSegment(self.mappings[at], pristine, found))
        return mapped

    def _foreign_buffers(self) -> Any:
        for view, size in zip(self._buffers[::2], self._buffers[1::2], strict=True):
            position, _, memory = self.locate(view, writable=False)
            yield memoryview(memory)[position.offset : position.offset + size]

    def _read(self, block: _Data) -> Any:
        if isinstance(block, tuple):
            segment, offset, size = block
            return self.mappings[segment][offset : offset + size]
        if isinstance(block, shared_heap.SharedRef):
            return block.attach(self.handles[block.lock])
        return block


def _aligned_copy(memory: memoryview) -> memoryview:
    room = memoryview(bytearray(len(memory) + ALIGNMENT))
    start = (address_of(memory) - address_of(room)) % ALIGNMENT
    copy = room[start : start + len(memory)]
    copy[:] = memory
    return copy


current_unpacker: ContextVar[Unpacker] = ContextVar("current_unpacker")
