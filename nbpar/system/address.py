"""Memory by address. Arrays, tensors and foreign buffers all reduce to this."""

from __future__ import annotations

import ctypes
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from .finalizers import Releaser

Access = Literal["private", "shared", "read"]

#: From this size on, two threads copy or compare faster than one.
_THREADED = 32 << 20
_SLICE = 8 << 20


class _Buffer(ctypes.Structure):
    _fields_ = (("buf", ctypes.c_void_p), ("rest", ctypes.c_void_p * 15))


def _python_api(name: str, result: Any, *args: Any) -> Any:
    # A prototype of our own: `ctypes.pythonapi.name` is shared with every other library.
    return ctypes.PYFUNCTYPE(result, *args)((name, ctypes.pythonapi))


_from_memory = _python_api(
    "PyMemoryView_FromMemory", ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)
_get_buffer = _python_api(
    "PyObject_GetBuffer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p, ctypes.c_int
)
_release_buffer = _python_api("PyBuffer_Release", None, ctypes.c_void_p)
_memcmp = ctypes.CDLL("msvcrt" if sys.platform == "win32" else None).memcmp
_memcmp.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)


class Piece(NamedTuple):
    """Bytes at ``address`` that belong at ``offset`` of a segment."""

    offset: int
    address: int
    size: int


def borrow(address: int, size: int) -> memoryview:
    """A view of memory that the caller keeps alive."""
    view: memoryview = _from_memory(address, size, 0x100)
    return view


def own(address: int, size: int, release: Callable[[], object]) -> memoryview:
    """A writable view of memory; ``release`` runs when the last view of it is gone."""
    block = (ctypes.c_ubyte * size).from_address(address)
    vars(block)["releaser"] = Releaser(release)
    return memoryview(block).cast("B")


def address_of(buffer: Any) -> int:
    """Where a contiguous buffer starts."""
    info = _Buffer()
    _get_buffer(buffer, ctypes.byref(info), 0)
    address: int = info.buf or 0
    _release_buffer(ctypes.byref(info))
    return address


def equal(a: int, b: int, size: int) -> bool:
    """Whether ``size`` bytes at the two addresses are the same."""
    if size < _THREADED:
        return bool(_memcmp(a, b, size) == 0)
    different: list[Piece] = []

    def compare(piece: Piece) -> None:
        if not different and _memcmp(a + piece.offset, piece.address, piece.size):
            different.append(piece)

    in_slices(compare, [Piece(0, b, size)])
    return not different


Work = Callable[[Piece], object]


def _sliced(pieces: Sequence[Piece]) -> Iterator[Piece]:
    for piece in pieces:
        offset, address, size = piece
        while size > (room := _SLICE - offset % _SLICE):
            yield Piece(offset, address, room)
            offset, address, size = offset + room, address + room, size - room
        yield piece if size == piece.size else Piece(offset, address, size)


def in_slices(work: Work, pieces: Sequence[Piece], second: Work | None = None) -> None:
    """Apply ``work``, which releases the GIL, to slices short enough to interrupt between.

    Where it pays, another thread starts from the remote end, and applies ``second`` if that is given.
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
        helper = threading.Thread(
            target=drain, args=(second or work, slices.pop), name="nbpar-copy"
        )
        try:
            helper.start()
            drain(work, slices.popleft)
            helper.join()
        except BaseException as error:
            # The caller frees the memory next, so the helper must be out of it first.
            errors.append(error)
            if helper.ident is not None:
                helper.join()
    if errors:
        raise errors.pop(0)
