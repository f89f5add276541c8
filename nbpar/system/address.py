"""This module works on memory by address, so arrays, tensors and other buffers need one path."""

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p, py_object
from typing import Any, Literal, NamedTuple

from .finalizers import Releaser

Access = Literal["private", "shared", "read"]

#: From this size on, two threads copy or compare faster than one.
_THREADED = 32 << 20
_SLICE = 8 << 20


class _Buffer(ctypes.Structure):
    _fields_ = (("buf", c_void_p), ("rest", c_void_p * 15))


def _python_api(name: str, result: Any, *args: Any) -> Any:
    # This makes a new prototype, because every library shares `ctypes.pythonapi.name`.
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


_from_memory = _python_api("PyMemoryView_FromMemory", py_object, c_void_p, c_ssize_t, c_int)
_get_buffer = _python_api("PyObject_GetBuffer", c_int, py_object, c_void_p, c_int)
_release_buffer = _python_api("PyBuffer_Release", None, c_void_p)
_memcmp = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_memcmp.argtypes = (c_void_p, c_void_p, c_size_t)


class Piece(NamedTuple):
    """These are the bytes at ``address`` that belong at ``offset`` in a segment."""

    offset: int
    address: int
    size: int


Work = Callable[[Piece], object]


def borrow(address: int, size: int) -> memoryview:
    """Return a read-only view of memory that the caller keeps alive."""
    view: memoryview = _from_memory(address, size, 0x100)
    return view


def owned_view(address: int, size: int, release: Callable[[], object]) -> memoryview:
    """Return a writable view of memory, and call ``release`` when its last view is gone."""
    block = (ctypes.c_ubyte * size).from_address(address)
    vars(block)["releaser"] = Releaser(release)
    return memoryview(block).cast("B")


def address_of(buffer: Any) -> int:
    """Return the address at which a contiguous buffer starts."""
    info = _Buffer()
    _get_buffer(buffer, ctypes.byref(info), 0)
    address: int = info.buf or 0
    _release_buffer(ctypes.byref(info))
    return address


def equal(a: int, b: int, size: int) -> bool:
    """Return whether the ``size`` bytes at the two addresses are the same."""
    if size < _THREADED:
        return bool(_memcmp(a, b, size) == 0)
    different: list[Piece] = []

    def compare(piece: Piece) -> None:
        if not different and _memcmp(a + piece.offset, piece.address, piece.size):
            different.append(piece)

    in_slices(compare, [Piece(0, b, size)])
    return not different


def _sliced(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        offset, address, size = piece
        while size > (room := _SLICE - offset % _SLICE):
            yield Piece(offset, address, room)
            offset, address, size = offset + room, address + room, size - room
        yield piece if size == piece.size else Piece(offset, address, size)


def in_slices(work: Work, pieces: Sequence[Piece], second: Work | None = None) -> None:
    """Apply ``work``, which releases the GIL, to slices short enough to interrupt between.

    For large data another thread works backwards from the end, with ``second`` if that is given.
    """
    slices = deque(_sliced(pieces))
    total = sum(piece.size for piece in pieces)
    errors: list[BaseException] = []

    def drain(apply: Work, take: Callable[[], Piece]) -> None:
        try:
            while not errors:
                try:
                    piece = take()
                except IndexError:
                    return
                apply(piece)
        except BaseException as error:
            errors.append(error)

    # Short slices would only hand the GIL back and forth.
    if total < _THREADED or total < len(slices) << 18:
        drain(work, slices.popleft)
    else:
        from_end = (second or work, slices.pop)
        helper = threading.Thread(target=drain, args=from_end, name="nbpar-copy")
        try:
            helper.start()
            drain(work, slices.popleft)
            helper.join()
        except BaseException as error:
            # The caller frees the memory next, so the helper must have stopped using it.
            errors.append(error)
            if helper.ident is not None:
                helper.join()
    if errors:
        raise errors.pop(0)
