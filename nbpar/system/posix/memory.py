"""Shared segments: nameless files that the OS frees with their last descriptor and mapping."""

from __future__ import annotations

import ctypes
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from ..address import Access, Piece, borrow, in_slices, own
from ..handle import Handle as Handle

assert sys.platform != "win32"

# Before Python 3.13 every `mmap.mmap` holds a descriptor of its own, so call libc directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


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


def duplicate(handle: Handle) -> Handle:
    return Handle(os.dup(handle.value))


def map_segment(handle: Handle, size: int, access: Access, offset: int = 0) -> memoryview:
    """Map a segment. The mapping needs no descriptor, and ends with its last view."""
    return _map(handle.value, size, access, offset)


def map_file(fd: int, size: int, offset: int) -> memoryview:
    """Map part of an open file copy-on-write. The file may then be closed."""
    return _map(fd, size, "private", offset)


def _map(fd: int, size: int, access: Access, offset: int) -> memoryview:
    flags = mmap.MAP_PRIVATE if access == "private" else mmap.MAP_SHARED
    protection = mmap.PROT_READ | (0 if access == "read" else mmap.PROT_WRITE)
    address = _libc.mmap(None, size, protection, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return own(address, size, lambda: _libc.munmap(address, size))


def export(handle: Handle) -> Any:
    """A stand-in that multiprocessing's own pickler carries. Its ``detach()`` gives the value."""
    from multiprocessing import context, reduction

    if popen := context.get_spawning_popen():
        # A process that is being started inherits the descriptor later, by number.
        vars(popen).setdefault("_nbpar_handles", []).append(handle)
    return reduction.DupFd(handle.value)
