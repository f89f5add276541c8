"""Shared segments: nameless files that the OS frees with their last descriptor and mapping."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence

from ..address import Access, Piece, borrow, in_slices, own

assert sys.platform != "win32"

# Before Python 3.13 every `mmap.mmap` holds a descriptor of its own, so call libc directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class Handle:
    """An open descriptor that a channel can carry. It closes with its last reference."""

    __slots__ = ("value",)

    def __init__(self, value: int) -> None:
        self.value = value

    def detach(self) -> int:
        value, self.value = self.value, -1
        return value

    # `_close` is bound early because `os` may be gone when the interpreter exits.
    def close(self, _close: Callable[[int], None] = os.close) -> None:
        if (value := self.detach()) >= 0:
            _close(value)

    __del__ = close


def create_segment(size: int) -> Handle:
    if hasattr(os, "memfd_create"):
        # The size of /dev/shm does not limit a memfd.
        handle = Handle(os.memfd_create("nbpar"))
    else:
        # macOS cannot map shm_open memory copy-on-write, so use a file that has no name.
        with tempfile.TemporaryFile(prefix="nbpar-") as file:
            handle = Handle(os.dup(file.fileno()))
    os.ftruncate(handle.value, size)
    return handle


def write_segment(handle: Handle, size: int, pieces: Sequence[Piece]) -> None:
    """Fill by ``pwrite``: when space runs out it raises, where a mapping gives a bus error."""

    def write(piece: Piece) -> None:
        data, done = borrow(piece.address, piece.size), 0
        while done < piece.size:
            done += os.pwrite(handle.value, data[done:], piece.offset + done)

    in_slices(write, pieces)


def map_segment(handle: Handle, size: int, access: Access) -> memoryview:
    """Map a segment. The mapping needs no descriptor, and ends with its last view."""
    flags = mmap.MAP_PRIVATE if access == "private" else mmap.MAP_SHARED
    protection = mmap.PROT_READ | (0 if access == "read" else mmap.PROT_WRITE)
    address = _libc.mmap(None, size, protection, flags, handle.value, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return own(address, size, lambda: _libc.munmap(address, size))
