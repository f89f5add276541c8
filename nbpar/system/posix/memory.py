"""Shared segments: nameless files that the OS frees with their last descriptor and mapping."""

from __future__ import annotations

import ctypes
import os
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from nbpar.system.address import Access, Piece, borrow, in_slices
from nbpar.system.handle import Handle as Handle

from .mapping import map_part, write_huge

assert sys.platform != "win32"

# Conda's Python is built for an old libc, so it has no `os.memfd_create` even where libc has it.
_libc = ctypes.CDLL(None, use_errno=True)
_memfd_create = getattr(_libc, "memfd_create", None) if sys.platform == "linux" else None
_MFD_CLOEXEC = 1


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
    """Fill by ``pwrite``: when space runs out it raises, where a mapping gives a bus error.

    Writes to one file wait for each other, so the second thread fills huge pages instead. Either
    can be the faster: a virtual machine may have to ask its host for each huge page.
    """

    def write(piece: Piece, done: int = 0) -> None:
        data = borrow(piece.address, piece.size)
        while done < piece.size:
            done += os.pwrite(handle.value, data[done:], piece.offset + done)

    in_slices(write, pieces, lambda piece: write(piece, write_huge(handle.value, piece)))


def duplicate(handle: Handle) -> Handle:
    return Handle.opened(os.dup, handle.value)


def map_segment(handle: Handle, size: int, access: Access, offset: int = 0) -> memoryview:
    """Map a segment. The mapping needs no descriptor, and ends with its last view."""
    return map_part(handle.value, size, access, offset)


def map_file(fd: int, size: int, offset: int) -> memoryview:
    """Map part of an open file copy-on-write. The file may then be closed."""
    return map_part(fd, size, "private", offset)


def export(handle: Handle) -> Any:
    """A stand-in that multiprocessing's own pickler carries. Its ``detach()`` gives the value."""
    from multiprocessing import context, reduction

    if popen := context.get_spawning_popen():
        # A process that is being started inherits the descriptor later, by number.
        vars(popen).setdefault("_nbpar_handles", []).append(handle)
    return reduction.DupFd(handle.value)
