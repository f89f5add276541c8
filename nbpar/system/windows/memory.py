"""This module creates, fills and maps segments: nameless sections, freed with their last use."""

import _winapi
import ctypes
import functools
import msvcrt
import sys
from collections.abc import Sequence
from typing import Any

from nbpar.system.address import Access, Piece, address_of, in_slices, owned_view
from nbpar.system.handle import Handle
from . import api
from .channel import copy_between

assert sys.platform == "win32"

_PAGE_READWRITE, _PAGE_WRITECOPY = 4, 8
_ACCESS = {"private": 1, "shared": 2, "read": 4}  # FILE_MAP_COPY, _WRITE, _READ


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
    address = api.MapViewOfFile(handle.value, _ACCESS[access], *divmod(offset, 1 << 32), size)
    return owned_view(address, size, functools.partial(api.UnmapViewOfFile, address))


def map_file(fd: int, size: int, offset: int) -> memoryview:
    file = msvcrt.get_osfhandle(fd)
    section = Handle(api.CreateFileMapping(file, None, _PAGE_WRITECOPY, 0, 0, None))
    return map_segment(section, size, "private", offset)


def export(handle: Handle) -> Any:
    from multiprocessing import reduction

    return reduction.DupHandle(handle.value, _winapi.FILE_MAP_ALL_ACCESS)
