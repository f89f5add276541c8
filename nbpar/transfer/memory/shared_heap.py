"""Memory that is shared for good: the registry behind `nbpar.share`.

An *arena* is one segment, and so one descriptor. A *block* is a part of it that is mapped, and
freed, as a whole. Anything whose address lies in a block travels as a `SharedRef`, never as bytes.

Where the OS can free part of a segment, a process has one arena that only grows. Elsewhere a few
large blocks get an arena each, and the rest fill arenas that double in size.
"""

from __future__ import annotations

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

#: Anything smaller than _PACKED goes into a block of size _PACK with others.
_PACKED, _PACK = 512 << 10, 4 << 20
#: Where parts cannot be freed: how many arenas may hold a single block, and the least other size.
_ALONE, _SLAB = 24, 64 << 20
_SWEEP_PAUSE = 0.2


class _Arena:
    def __init__(self, handle: system.Handle, token: bytes, size: int = 0) -> None:
        self.handle, self.token = handle, token
        #: Known only to the process that made it, which alone adds blocks.
        self.size, self.used = size, 0
        #: In the token, so that all processes agree: one that took no lease could lose its data.
        self.divisible = bool(token[0])
        _state.arenas[token] = self

    def lease(self, spans: Iterable[tuple[int, int]]) -> system.Handle:
        return _reopened(self.handle, self.token, spans)


def _reopened(
    handle: system.Handle, token: bytes, spans: Iterable[tuple[int, int]]
) -> system.Handle:
    return file_ranges.lease(handle, spans) if token[0] else file_ranges.duplicate(handle)


class _Block:
    """Lives exactly as long as its mapping, which holds the only strong reference."""

    def __init__(self, arena: _Arena, offset: int, view: memoryview) -> None:
        self.arena, self.offset, self.size = arena, offset, len(view)
        self.address = address_of(view)
        self._mapping: Any = weakref.ref(view.obj)
        vars(view.obj)["block"] = self
        weakref.finalize(self, _free, arena, offset, self.size).atexit = False

    def memory(self) -> memoryview | None:
        mapping = self._mapping()
        return None if mapping is None else memoryview(mapping).cast("B")


class _State:
    def __init__(self) -> None:
        self.arenas: weakref.WeakValueDictionary[bytes, _Arena] = weakref.WeakValueDictionary()
        self.blocks: weakref.WeakValueDictionary[tuple[bytes, int], _Block]
        self.blocks = weakref.WeakValueDictionary()
        self.borrowed: weakref.WeakSet[_Block] = weakref.WeakSet()
        self.by_address: weakref.WeakValueDictionary[int, _Block] = weakref.WeakValueDictionary()
        #: The blocks' addresses in order. Those of freed blocks are removed only now and then.
        self.addresses: list[int] = []
        self.pack: tuple[memoryview, int] | None = None
        self.begin()

    def begin(self) -> None:
        """Also in a forked child, which must not add to what its parent is filling."""
        self.lock = threading.RLock()
        self.own: _Arena | None = None
        self.slab: weakref.ref[_Arena] | None = None
        self.pack = None
        #: Offsets and sizes in `own` that this process has dropped, but another still uses.
        self.lingering: set[tuple[int, int]] = set()
        self.sweeping = threading.Lock()


_state = _State()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_state.begin)


def _free(arena: _Arena, offset: int, size: int) -> None:
    freed = not arena.divisible or file_ranges.free_if_unused(arena.handle, offset, size)
    if not freed and arena is _state.own:
        _state.lingering.add((offset, size))
        if _state.sweeping.acquire(blocking=False):
            # The collector may call this anywhere, even inside one of `threading`'s own locks.
            _thread.start_new_thread(_sweep, (arena,))


def _sweep(arena: _Arena) -> None:
    """The last user frees a block, but not if it is killed or leaves by ``os._exit``."""
    while True:
        pause = _SWEEP_PAUSE
        while _state.lingering:
            time.sleep(pause)
            began = time.thread_time()
            for part in list(_state.lingering):
                if file_ranges.free_if_unused(arena.handle, *part):
                    _state.lingering.discard(part)
            pause = max(_SWEEP_PAUSE, 100 * (time.thread_time() - began))
        _state.sweeping.release()
        if not _state.lingering or not _state.sweeping.acquire(blocking=False):
            return


def _map(arena: _Arena, offset: int, size: int) -> memoryview:
    lease = arena.lease([(offset, size)])
    view = system.map_segment(lease, size, "shared", offset)
    block = _state.blocks[arena.token, offset] = _Block(arena, offset, view)
    addresses = _state.addresses
    if len(addresses) > 2 * len(_state.by_address) + 16:
        addresses[:] = sorted(_state.by_address)
    first, end = (bisect.bisect_left(addresses, block.address + at) for at in (0, size))
    _state.by_address[block.address] = block
    addresses[first:end] = [block.address]
    return view


def _find(address: int) -> _Block | None:
    if not _state.addresses:
        return None
    with _state.lock:
        at = bisect.bisect_right(_state.addresses, address)
        block = _state.by_address.get(_state.addresses[at - 1]) if at else None
    return block if block and address < block.address + block.size else None


def _block_at(address: int) -> _Block:
    block = _find(address)
    assert block
    return block


def holds(address: int) -> bool:
    return _find(address) is not None


def borrowed() -> int:
    """How many blocks are mapped here that came from another process."""
    return len(_state.borrowed)


def span_of(view: View) -> tuple[int, int] | None:
    """The address and size of a view's storage, if that is shared."""
    if view.remote or (block := _find(view.low)) is None:
        return None
    low = max(block.address, min(view.base, view.low))
    high = min(block.address + block.size, max(view.base + view.extent, view.high))
    return low, high - low


def _new_arena(size: int) -> _Arena:
    return _Arena(
        system.create_segment(size), bytes([file_ranges.can_free()]) + os.urandom(12), size
    )


def _arena_for(size: int) -> _Arena:
    if file_ranges.can_free():
        arena = _state.own = _state.own or _new_arena(size)
        os.ftruncate(arena.handle.value, arena.used + size)
        arena.size = arena.used + size
        return arena
    if len(_state.arenas) < _ALONE and size > _PACK:
        return _new_arena(size)
    slab = _state.slab() if _state.slab else None
    if slab is None or slab.used + size > slab.size:
        slab = _new_arena(max(size, _SLAB, 2 * slab.size if slab else 0))
        _state.slab = weakref.ref(slab)
    return slab


def _new_block(size: int) -> memoryview:
    size += -size % file_ranges.GRAIN
    arena = _arena_for(size)
    offset, arena.used = arena.used, arena.used + size
    return _map(arena, offset, size)


def allocate(size: int, skew: int = 0) -> memoryview:
    """Zeroed shared memory that starts ``skew`` bytes past an aligned address. Fill it by `write`."""
    with _state.lock:
        if size >= _PACKED:
            return _new_block(skew + size)[skew : skew + size]
        if _state.pack is None or _state.pack[1] + skew + size > _PACK:
            _state.pack = _new_block(_PACK), 0
        pack, start = _state.pack[0], _state.pack[1] + skew
        # The gap keeps neighbours from looking like parts of one storage.
        _state.pack = pack, start + size + ALIGNMENT - (start + size) % ALIGNMENT
        return pack[start : start + size]


def write(memory: memoryview, offset: int, address: int, size: int) -> None:
    """Copy into `allocate`'s memory. Running out of room is an error here, not a bus error."""
    block = _block_at(start := address_of(memory))
    piece = Piece(block.offset + start - block.address + offset, address, size)
    system.write_segment(block.arena.handle, block.arena.size, [piece])


def copy_in(spans: Sequence[tuple[int, int]]) -> list[memoryview]:
    """Shared copies of the memory at these addresses and sizes."""
    require_room(sum(size for _, size in spans))
    copies = []
    for address, size in spans:
        copies.append(memory := allocate(size, address % ALIGNMENT))
        write(memory, 0, address, size)
    return copies


def whole_block(memory: memoryview) -> memoryview:
    block = _block_at(address_of(memory)).memory()
    assert block is not None
    return block


def private_view(memory: memoryview) -> memoryview | None:
    """The same bytes copy-on-write, or None if they are not in a block."""
    if (block := _find(address := address_of(memory))) is None:
        return None
    start = block.offset + address - block.address
    skip = start % file_ranges.GRAIN
    view = system.map_segment(block.arena.handle, skip + len(memory), "private", start - skip)
    vars(view.obj)["source"] = memory  # The pages that are not written to are still the block's.
    return view[skip:]


@dataclass(slots=True)
class SharedRef:
    """Where some bytes are: in a block of the arena that a payload's handle ``lease`` is open on."""

    lease: int
    token: bytes
    block_offset: int
    block_size: int
    offset: int
    size: int

    def __reduce__(self) -> Any:
        where = self.block_offset, self.block_size, self.offset, self.size
        return SharedRef, (self.lease, self.token, *where)

    def attach(self, lease: system.Handle) -> memoryview:
        key = self.token, self.block_offset
        with _state.lock:
            block = _state.blocks.get(key)
            if (view := block.memory() if block else None) is None:
                arena = _state.arenas.get(self.token) or _Arena(
                    _reopened(lease, self.token, []), self.token
                )
                view = _map(arena, self.block_offset, self.block_size)
                _state.borrowed.add(_state.blocks[key])
        return view[self.offset : self.offset + self.size]


def lend(
    spans: Sequence[tuple[int, int]], first: int
) -> tuple[list[SharedRef], list[system.Handle]]:
    """Loans of these addresses and sizes, and their leases, which are numbered from ``first``.

    A lease keeps its blocks on the way, even if the sender drops them or dies.
    """
    arenas: dict[_Arena, tuple[int, set[tuple[int, int]]]] = {}
    loans = []
    for address, size in spans:
        block = _block_at(address)
        number, leased = arenas.setdefault(block.arena, (first + len(arenas), set()))
        leased.add(part := (block.offset, block.size))
        loans.append(SharedRef(number, block.arena.token, *part, address - block.address, size))
    return loans, [a.lease(sorted(leased)) for a, (_, leased) in arenas.items()]
