"""This module maps a range of a segment or file, and frees one while the rest is in use.

On Linux a *range lock* is a fresh open file description with a read lock on the range. The lock
lasts as long as any descriptor or mapping made from it: through a fork, inside a socket, and no
longer than a killed process. So the OS itself counts a range's users. Elsewhere no range is freed
early.
"""

import mmap
import sys
from collections.abc import Iterable

from .handle import Handle

if sys.platform == "win32":
    from .windows.memory import copy_handle, export, map_file
else:
    from .posix.memory import copy_handle, export, map_file

__all__ = ["GRAIN", "can_free", "duplicate", "export", "free_if_unused", "lock_ranges", "map_file"]

#: A mapped range starts at a multiple of this.
GRAIN = mmap.ALLOCATIONGRANULARITY


def duplicate(handle: Handle) -> Handle:
    return copy_handle(handle.value)


if sys.platform == "linux":
    import ctypes
    import errno
    import fcntl
    import functools
    import os
    import struct

    from .posix.memory import create_segment, map_segment

    _FLOCK = struct.Struct("hhqqi4x")
    _PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
    _fallocate = ctypes.CDLL(None).fallocate
    _fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64)

    def lock_ranges(handle: Handle, ranges: Iterable[tuple[int, int]]) -> Handle:
        """Return a new handle that keeps these (offset, size) ranges from being freed."""
        fresh = Handle.opened(os.open, f"/proc/self/fd/{handle.value}", os.O_RDWR)
        for span in ranges:
            fcntl.fcntl(fresh.value, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, 0, *span, 0))
        return fresh

    def _is_leased(handle: Handle, offset: int, size: int) -> bool:
        question = _FLOCK.pack(fcntl.F_WRLCK, 0, offset, size, 0)
        answer = fcntl.fcntl(handle.value, fcntl.F_OFD_GETLK, question)
        return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)

    @functools.cache
    def can_free() -> bool:
        """Try freeing a range, because some sandboxes imitate Linux without these locks."""
        segment = create_segment(GRAIN)
        try:
            view = map_segment(lock_ranges(segment, [(0, GRAIN)]), GRAIN, "shared")
            held = _is_leased(segment, 0, GRAIN)
            del view
            return held and _fallocate(segment.value, _PUNCH_HOLE, 0, GRAIN) == 0
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENOMEM):
                raise  # Such a shortage is temporary, and must not be cached as the answer.
            return False

    def free_if_unused(handle: Handle, offset: int, size: int) -> bool:
        """Free the range unless it is locked, and say if it did. ``handle`` must not lock it."""
        if _is_leased(handle, offset, size):
            return False
        _fallocate(handle.value, _PUNCH_HOLE, offset, size)
        return True

else:

    def can_free() -> bool:
        return False

    def lock_ranges(handle: Handle, ranges: Iterable[tuple[int, int]]) -> Handle:
        return duplicate(handle)

    def free_if_unused(handle: Handle, offset: int, size: int) -> bool:
        return False
