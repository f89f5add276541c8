"""Mappings that hold no descriptor, and Linux's huge pages.

A segment in huge pages fills several times faster, and costs next to nothing to map or free.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

from nbpar.system.address import Access, Piece, address_of, own

assert sys.platform != "win32"

# Before Python 3.13 every `mmap.mmap` holds a descriptor of its own, so call libc directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

_HUGE = 2 << 20
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25


@functools.cache
def _has_huge_pages() -> bool:
    with contextlib.suppress(OSError, ValueError):
        return int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text()) == _HUGE
    return False


def _mmap(at: int | None, size: int, protection: int, flags: int, fd: int, offset: int) -> int:
    address: int = _libc.mmap(at, size, protection, flags, fd, offset)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return address


def map_part(fd: int, size: int, access: Access, offset: int) -> memoryview:
    """The mapping ends with its last view."""
    flags = mmap.MAP_PRIVATE if access == "private" else mmap.MAP_SHARED
    protection = mmap.PROT_READ | (0 if access == "read" else mmap.PROT_WRITE)
    if size < _HUGE or not _has_huge_pages():
        address = _mmap(None, size, protection, flags, fd, offset)
    else:
        # A huge page is mapped whole only at an address that is aligned as its offset is.
        used = size + -size % mmap.PAGESIZE
        room = _mmap(None, used + _HUGE, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        address = room + (offset - room) % _HUGE
        try:
            _mmap(address, size, protection, flags | _MAP_FIXED, fd, offset)
        except OSError:
            _libc.munmap(room, used + _HUGE)
            raise
        _libc.munmap(room, address - room)
        _libc.munmap(address + used, room + _HUGE - address)
    return own(address, size, functools.partial(_libc.munmap, address, size))


def write_huge(fd: int, piece: Piece) -> int:
    """Copy the start of a piece into huge pages, if Linux (6.1 on) grants them. Returns how much."""
    size = piece.size - piece.size % _HUGE
    if piece.offset % _HUGE or not size or not _has_huge_pages():
        return 0
    view = map_part(fd, size, "shared", piece.offset)
    start = address_of(view)
    for done in range(0, size, _HUGE):
        # Only a range with a page in it can be collapsed. Neither call can cause a bus error.
        if _libc.madvise(start + done, 1, _MADV_POPULATE_WRITE) or _libc.madvise(
            start + done, _HUGE, _MADV_COLLAPSE
        ):
            return done
        ctypes.memmove(start + done, piece.address + done, _HUGE)
    return size
