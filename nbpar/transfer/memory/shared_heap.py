"""The shared heap is the memory behind `nbpar.share`, which every process can write to.

Shared data must cost the same to send at any size, use few descriptors, and be freed with its last
user, however that process ends. So the heap is a few large segments, cut into blocks. A block is
mapped, and freed, as a whole. Anything whose address lies in a block travels as a `SharedRef`,
never as bytes. Each mapping of a block, and each message that refers to it, holds a range lock on
it: a descriptor that the system closes when its process dies.

Where the system can free part of a segment, a process has one segment that only grows. Elsewhere a
few large blocks get a segment each, and the rest fill segments that double in size. There a block's
memory comes back only with its whole segment. Small allocations share a block everywhere, so one of
them keeps its neighbours' memory too.
"""

import _thread
import bisect
import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nbpar import system
from nbpar.system import file_ranges
from nbpar.system.address import Piece, address_of
from .segment_cache import require_room
from .views import ALIGNMENT, View

#: Anything smaller than _SMALL goes into a block of size _SMALL_BLOCK with others.
_SMALL, _SMALL_BLOCK = 512 << 10, 4 << 20
#: Where parts cannot be freed, only _ALONE segments hold one block. Others are _SLAB or more.
_ALONE, _SLAB = 24, 64 << 20
_SWEEP_PAUSE = 0.2

#: A span is an address or offset, and a size.
Span = tuple[int, int]


class _HeapSegment:
    def __init__(self, handle: system.Handle, token: bytes, size: int = 0) -> None:
        self.handle, self.token = handle, token
        #: Only the process that made the segment knows these, and only it adds blocks.
        self.size, self.used = size, 0
        #: Whether parts can be freed is in the token, since every process must then take locks.
        self.divisible = bool(token[0])
        _heap.segments[token] = self


def _locked_copy(handle: system.Handle, token: bytes, spans: Iterable[Span]) -> system.Handle:
    return file_ranges.lock_ranges(handle, spans) if token[0] else file_ranges.duplicate(handle)


class _Block:
    """This is a mapped part of a segment. Only its mapping refers to it, so both end together."""

    def __init__(self, segment: _HeapSegment, offset: int, view: memoryview) -> None:
        self.segment, self.offset, self.size = segment, offset, len(view)
        self.address = address_of(view)
        self._mapping: Any = weakref.ref(view.obj)
        vars(view.obj)["block"] = self
        weakref.finalize(self, _free, segment, offset, self.size).atexit = False

    def memory(self) -> memoryview | None:
        mapping = self._mapping()
        return None if mapping is None else memoryview(mapping).cast("B")


class _Heap:
    def __init__(self) -> None:
        self.segments = weakref.WeakValueDictionary[bytes, _HeapSegment]()
        self.blocks = weakref.WeakValueDictionary[tuple[bytes, int], _Block]()
        self.borrowed: weakref.WeakSet[_Block] = weakref.WeakSet()
        self.by_address = weakref.WeakValueDictionary[int, _Block]()
        #: These are the blocks' addresses in order. Those of freed blocks are removed lazily.
        self.addresses: list[int] = []
        self.reset()

    def reset(self) -> None:
        """Start with nothing to add to. A forked child must not add to what its parent fills."""
        self.lock = threading.RLock()
        self.own: _HeapSegment | None = None
        self.slab: weakref.ref[_HeapSegment] | None = None
        #: Small allocations go into this block, from this offset on.
        self.filling: tuple[memoryview, int] | None = None
        #: This process has dropped these offsets and sizes in `own`, but another still uses them.
        self.lingering: set[Span] = set()
        self.sweeping = threading.Lock()


_heap = _Heap()
system.after_fork(_heap.reset)


def _free(segment: _HeapSegment, offset: int, size: int) -> None:
    freed = not segment.divisible or file_ranges.free_if_unused(segment.handle, offset, size)
    if not freed and segment is _heap.own:
        _heap.lingering.add((offset, size))
        if _heap.sweeping.acquire(blocking=False):
            # The collector may call this anywhere, even inside one of `threading`'s own locks.
            _thread.start_new_thread(_sweep, (segment,))


def _sweep(segment: _HeapSegment) -> None:
    """Free the blocks whose last user could not, because it was killed or left by ``os._exit``."""
    while True:
        pause = _SWEEP_PAUSE
        while _heap.lingering:
            time.sleep(pause)
            began = time.thread_time()
            for part in list(_heap.lingering):
                if file_ranges.free_if_unused(segment.handle, *part):
                    _heap.lingering.discard(part)
            pause = max(_SWEEP_PAUSE, 100 * (time.thread_time() - began))
        _heap.sweeping.release()
        if not _heap.lingering or not _heap.sweeping.acquire(blocking=False):
            return


def _map(segment: _HeapSegment, offset: int, size: int) -> memoryview:
    lock = _locked_copy(segment.handle, segment.token, [(offset, size)])
    view = system.map_segment(lock, size, "shared", offset)
    block = _heap.blocks[segment.token, offset] = _Block(segment, offset, view)
    addresses = _heap.addresses
    if len(addresses) > 2 * len(_heap.by_address) + 16:
        addresses[:] = sorted(_heap.by_address)
    first, end = (bisect.bisect_left(addresses, block.address + at) for at in (0, size))
    _heap.by_address[block.address] = block
    addresses[first:end] = [block.address]
    return view


def _find(address: int) -> _Block | None:
    if not _heap.addresses:
        return None
    with _heap.lock:
        at = bisect.bisect_right(_heap.addresses, address)
        block = _heap.by_address.get(_heap.addresses[at - 1]) if at else None
    return block if block and address < block.address + block.size else None


def _block_at(address: int) -> _Block:
    block = _find(address)
    assert block
    return block


def holds(address: int) -> bool:
    return _find(address) is not None


def borrowed() -> int:
    """Return how many of the blocks that are mapped here came from another process."""
    return len(_heap.borrowed)


def span_of(view: View) -> Span | None:
    """Return the address and size of a view's storage, if that is in the heap."""
    if view.remote or (block := _find(view.low)) is None:
        return None
    low = max(block.address, min(view.base, view.low))
    high = min(block.address + block.size, max(view.base + view.extent, view.high))
    return low, high - low


def _new_segment(size: int) -> _HeapSegment:
    token = bytes([file_ranges.can_free()]) + os.urandom(12)
    return _HeapSegment(system.create_segment(size), token, size)


def _segment_for(size: int) -> _HeapSegment:
    if file_ranges.can_free():
        segment = _heap.own = _heap.own or _new_segment(size)
        os.ftruncate(segment.handle.value, segment.used + size)
        segment.size = segment.used + size
        return segment
    if len(_heap.segments) < _ALONE and size > _SMALL_BLOCK:
        return _new_segment(size)
    slab = _heap.slab() if _heap.slab else None
    if slab is None or slab.used + size > slab.size:
        slab = _new_segment(max(size, _SLAB, 2 * slab.size if slab else 0))
        _heap.slab = weakref.ref(slab)
    return slab


def _new_block(size: int) -> memoryview:
    size += -size % file_ranges.GRAIN
    segment = _segment_for(size)
    offset, segment.used = segment.used, segment.used + size
    return _map(segment, offset, size)


def allocate(size: int, skew: int = 0) -> memoryview:
    """Return zeroed memory for `write_into`, starting ``skew`` bytes past an aligned address."""
    with _heap.lock:
        if size >= _SMALL:
            return _new_block(skew + size)[skew : skew + size]
        if _heap.filling is None or _heap.filling[1] + skew + size > _SMALL_BLOCK:
            _heap.filling = _new_block(_SMALL_BLOCK), 0
        filling, start = _heap.filling[0], _heap.filling[1] + skew
        # The gap keeps neighbours from looking like parts of one storage.
        _heap.filling = filling, start + size + ALIGNMENT - (start + size) % ALIGNMENT
        return filling[start : start + size]


def write_into(memory: memoryview, offset: int, address: int, size: int) -> None:
    """Copy into the heap's memory. Running out of room is an error here, not a bus error."""
    block = _block_at(start := address_of(memory))
    piece = Piece(block.offset + start - block.address + offset, address, size)
    system.write_segment(block.segment.handle, block.segment.size, [piece])


def copy_in(spans: Sequence[Span]) -> list[memoryview]:
    """Return copies in the heap of the memory at these addresses and sizes."""
    require_room(sum(size for _, size in spans))
    copies = []
    for address, size in spans:
        copies.append(memory := allocate(size, address % ALIGNMENT))
        write_into(memory, 0, address, size)
    return copies


def whole_block(memory: memoryview) -> memoryview:
    block = _block_at(address_of(memory)).memory()
    assert block is not None
    return block


def private_view(memory: memoryview) -> memoryview | None:
    """Return a copy-on-write mapping of the same bytes, or None if they are not in the heap."""
    if (block := _find(address := address_of(memory))) is None:
        return None
    start = block.offset + address - block.address
    skip = start % file_ranges.GRAIN
    view = system.map_segment(block.segment.handle, skip + len(memory), "private", start - skip)
    vars(view.obj)["source"] = memory  # The pages that are not written to are still the block's.
    return view[skip:]


@dataclass(slots=True)
class SharedRef:
    """This refers to bytes in the heap. ``lock`` is the number of a handle in the payload."""

    lock: int
    token: bytes
    block_offset: int
    block_size: int
    offset: int
    size: int

    def __reduce__(self) -> Any:
        where = self.block_offset, self.block_size, self.offset, self.size
        return SharedRef, (self.lock, self.token, *where)

    def attach(self, lock: system.Handle) -> memoryview:
        key = self.token, self.block_offset
        with _heap.lock:
            block = _heap.blocks.get(key)
            if (view := block.memory() if block else None) is None:
                segment = _heap.segments.get(self.token)
                segment = segment or _HeapSegment(_locked_copy(lock, self.token, []), self.token)
                view = _map(segment, self.block_offset, self.block_size)
                _heap.borrowed.add(_heap.blocks[key])
        return view[self.offset : self.offset + self.size]


def refs_to(spans: Sequence[Span], first: int) -> tuple[list[SharedRef], list[system.Handle]]:
    """Return references to these addresses and sizes, and locks numbered from ``first``.

    The locks keep the blocks alive on the way, even if the sender drops them or dies.
    """
    segments: dict[_HeapSegment, tuple[int, set[Span]]] = {}
    refs = []
    for address, size in spans:
        block = _block_at(address)
        number, locked = segments.setdefault(block.segment, (first + len(segments), set()))
        locked.add(part := (block.offset, block.size))
        refs.append(SharedRef(number, block.segment.token, *part, address - block.address, size))
    return refs, [
        _locked_copy(s.handle, s.token, sorted(locked)) for s, (_, locked) in segments.items()
    ]
