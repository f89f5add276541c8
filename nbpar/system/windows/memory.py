"""This module creates, fills and maps segments, and reads how much memory Windows has promised.

A segment is a nameless section, which is freed with its last use. Windows adds a copy-on-write view
of one to the commit charge in full, in each process, even if no page is ever written.
"""

import _winapi
import contextlib
import ctypes
import errno
import functools
import msvcrt
import sys
import winreg
from collections.abc import Sequence
from typing import Any

from nbpar import units
from nbpar.system import page_files
from nbpar.system.address import Access, Piece, address_of, in_slices, owned_view
from nbpar.system.handle import Handle
from . import api
from .channel import copy_between

assert sys.platform == "win32"

_PAGE_READWRITE, _PAGE_WRITECOPY = 4, 8
_ACCESS = {"private": 1, "shared": 2, "read": 4}  # FILE_MAP_COPY, _WRITE, _READ
_QUERY_LIMITED_INFORMATION = 0x1000
_ERROR_COMMITMENT_LIMIT = 1455
_MEMORY_SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


def create_segment(size: int) -> Handle:
    high, low = divmod(size, 1 << 32)
    return Handle(api.CreateFileMapping(-1, None, _PAGE_READWRITE, high, low, None))


def write_segment(handle: Handle, size: int, pieces: Sequence[Piece]) -> None:
    view = map_segment(handle, size, "shared")
    start = address_of(view)
    in_slices(lambda piece: ctypes.memmove(start + piece.offset, piece.address, piece.size), pieces)


def copy_handle(value: int) -> Handle:
    me = _winapi.GetCurrentProcess()
    return Handle(copy_between(value, me, me))


def map_segment(handle: Handle, size: int, access: Access, offset: int = 0) -> memoryview:
    try:
        address = api.MapViewOfFile(handle.value, _ACCESS[access], *divmod(offset, 1 << 32), size)
    except OSError as error:
        if error.winerror != _ERROR_COMMITMENT_LIMIT:
            raise
        reason = (
            f"Windows reserves {units.size(size)} of memory or page file for each process that "
            "reads this data, and has no more. Use fewer workers, or enlarge the page file"
        )
        raise OSError(errno.ENOMEM, reason, None, error.winerror) from None
    return owned_view(address, size, functools.partial(api.UnmapViewOfFile, address))


def map_file(fd: int, size: int, offset: int) -> memoryview:
    file = msvcrt.get_osfhandle(fd)
    section = Handle(api.CreateFileMapping(file, None, _PAGE_WRITECOPY, 0, 0, None))
    return map_segment(section, size, "private", offset)


def export(handle: Handle) -> Any:
    from multiprocessing import reduction

    return reduction.DupHandle(handle.value, _winapi.FILE_MAP_ALL_ACCESS)


def private_working_set(pid: int) -> int:
    """Return the resident bytes that a process cannot share, or 0 if Windows does not tell."""
    counters = api.MemoryCounters(size=ctypes.sizeof(api.MemoryCounters))
    if value := api.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid):
        process = Handle(value)
        api.GetProcessMemoryInfo(process.value, ctypes.byref(counters), counters.size)
    return int(counters.private_working_set)


@functools.cache
def _page_file_settings() -> list[str]:
    with (
        contextlib.suppress(OSError),
        winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, _MEMORY_SETTINGS) as key,
    ):
        value = winreg.QueryValueEx(key, "PagingFiles")[0]
        return [value] if isinstance(value, str) else list(value)  # Wine has a plain string.
    return []


def commit() -> tuple[int, int]:
    """Return the commit limit with the page files at their largest, and the commit charge."""
    now = api.MemoryStatus(size=ctypes.sizeof(api.MemoryStatus))
    api.GlobalMemoryStatusEx(ctypes.byref(now))
    present = max(0, now.commit_limit - now.physical)
    growth = page_files.room_to_grow(_page_file_settings(), now.physical, present)
    return now.commit_limit + growth, now.commit_limit - now.commit_free
