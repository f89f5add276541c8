"""This module describes the memory behind a tensor, for sending it or for noticing a write."""

import sys
import time
import zlib
from collections.abc import Iterator
from typing import Any

from nbpar.system.address import borrow
from nbpar.transfer.memory.views import TORCH, View

#: GPU memory is read this many bytes at a time.
_SLICE = 4 << 20


def view_of(tensor: Any, storage: Any, base: int) -> View:
    """Return a tensor's elements as a view, taking its storage to start at the address ``base``."""
    item = tensor.element_size()
    first = base + tensor.storage_offset() * item
    strides = [stride * item for stride in tensor.stride()]
    layout = item, tensor.shape, strides
    return View(TORCH, tensor, storage, base, storage.nbytes(), first, *layout)


def host_view_of(tensor: Any, storage: Any) -> View:
    """Return the view of a CPU tensor."""
    view = view_of(tensor, storage, storage.data_ptr())
    view.gather = None if tensor.is_conj() or tensor.is_neg() else _gather
    return view


def _gather(view: View) -> View:
    tensor: Any = view.keep
    dense = tensor.detach().contiguous()
    return host_view_of(dense, dense.untyped_storage())


def bytes_of(storage: Any) -> Any:
    """Return a whole storage as a tensor of bytes, on the storage's device."""
    torch = sys.modules["torch"]
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def host_slices(data: Any) -> Iterator[tuple[int, Any]]:
    """Yield a tensor of bytes as short CPU tensors, each with its offset."""
    for start in range(0, len(data), _SLICE):
        yield start, data[start : start + _SLICE].cpu()


def checksum(tensor: Any, deadline: float) -> int:
    """Return a checksum of the bytes that a tensor spans, on any device. May raise `TimeoutError`."""
    view = view_of(tensor, storage := tensor.untyped_storage(), 0)
    found = 0
    for _, part in host_slices(bytes_of(storage)[view.low : view.high]):
        found = zlib.crc32(borrow(part.data_ptr(), len(part)), found)
        if time.perf_counter() > deadline:
            raise TimeoutError
    return found
