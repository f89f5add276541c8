"""This module creates, fills and maps segments, which are files with no name.

The OS frees a segment with its last descriptor and mapping. On Linux a large one goes partly in
huge pages, which fill several times faster, and cost next to nothing to map or free.
"""

import contextlib
import ctypes
import functools
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nbpar.system.address import Access, Piece, address_of, borrow, in_slices, owned_view
from nbpar.system.handle import Handle

assert sys.platform != "win32"

# Before Python 3.13 every `mmap.mmap` holds a descriptor of its own, so call libc directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
# Conda's Python is built for an old libc, so it has no `os.memfd_create` even where libc has it.
_memfd_create = getattr(_libc, "memfd_create", None) if sys.platform == "linux" else None

_MFD_CLOEXEC = 1
_HUGE = 2 << 20
_MAP_FIXED, _MADV_POPULATE_WRITE, _MADV_COLLAPSE = 0x10, 23, 25


def create_segment(size: int) -> Handle:
    if _memfd_create:
        # The size of /dev/shm does not limit a memfd.
        handle = Handle.opened(_memfd_create, b"nbpar", _MFD_CLOEXEC)
        if handle.value < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    else:
        # macOS cannot map shm_open memory copy-on-write, so use a file that has no name.
        with tempfile.TemporaryFile(prefix="nbpar-") as file:
            handle = Handle.opened(os.dup, file.fileno())
    os.ftruncate(handle.value, size)
    return handle


def write_segment(handle: Handle, size: int, pieces: Sequence[Piece]) -> None:
    """Fill a segment with ``pwrite``, which raises when space runs out; a mapping would crash.

    Writes to one file wait for each other, so the second thread fills huge pages instead. Either
    can be the faster: a virtual machine may have to ask its host for each huge page.
    """

    def write(piece: Piece, done: int = 0) -> None:
        data = borrow(piece.address, piece.size)
        while done < piece.size:
            done += os.pwrite(handle.value, data[done:], piece.offset + done)

    in_slices(write, pieces, lambda piece: write(piece, _write_huge(handle.value, piece)))


def copy_handle(value: int) -> Handle:
    return Handle.opened(os.dup, value)


def map_segment(handle: Handle, size: int, access: Access, offset: int = 0) -> memoryview:
    """Map a segment. The mapping needs no descriptor, and ends with its last view."""
    return _map_range(handle.value, size, access, offset)


def map_file(fd: int, size: int, offset: int) -> memoryview:
    """Map part of an open file copy-on-write. The file may then be closed."""
    return _map_range(fd, size, "private", offset)


def export(handle: Handle) -> Any:
    """Return a stand-in that multiprocessing can pickle. Its ``detach()`` gives the value."""
    from multiprocessing import context, reduction

    if popen := context.get_spawning_popen():
        # A process that is being started inherits the descriptor later, by number.
        vars(popen).setdefault("_nbpar_handles", []).append(handle)
    return reduction.DupFd(handle.value)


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


def _map_range(fd: int, size: int, access: Access, offset: int) -> memoryview:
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
    return owned_view(address, size, functools.partial(_libc.munmap, address, size))


def _write_huge(fd: int, piece: Piece) -> int:
    """Copy the start of a piece into huge pages (Linux 6.1 on), and return how much went in."""
    size = piece.size - piece.size % _HUGE
    if piece.offset % _HUGE or not size or not _has_huge_pages():
        return 0
    view = _map_range(fd, size, "shared", piece.offset)
    start = address_of(view)
    for done in range(0, size, _HUGE):
        at = start + done
        # Only a range with a page in it can be collapsed. Neither call can cause a bus error.
        if _libc.madvise(at, 1, _MADV_POPULATE_WRITE) or _libc.madvise(at, _HUGE, _MADV_COLLAPSE):
            return done
        ctypes.memmove(at, piece.address + done, _HUGE)
    return size
