"""These reducers send tensors that are on a GPU, by way of host memory.

torch's own pickle holds the whole storage for each view of it, so the views arrive large and
apart. Here, a tensor is at first only noted, as a range of its storage. When the pickle is complete,
`copy_to_host` copies each range that is in use once, and the copies travel as CPU tensors do. The
receiver moves each to the GPU once, and makes the views on it.

CUDA can share memory between processes, but not on Windows, and only while the sender lives. So
each receiver gets a copy of its own, and `written_labels` finds the writes that stay in it.
"""

import contextlib
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nbpar.adapters import torch_internals
from nbpar.system.address import address_of, equal
from nbpar.transfer.memory.segment_cache import require_room
from nbpar.transfer.memory.views import Region, plan
from nbpar.transfer.payload import current_unpacker
from .base import BasePickler
from .tensor_views import bytes_of, host_slices, host_view_of, view_of

_DEVICE_TYPES = ("cuda", "mps")
#: Under this key, a pickler's notes have the numbers of its GPU views, by the id of their storage.
_NOTED = "GPU views"


def is_on_gpu(tensor: Any) -> bool:
    return tensor.device.type in _DEVICE_TYPES


def reduce(pickler: BasePickler, tensor: Any, layout: tuple[Any, ...]) -> Any:
    """Reduce a plain tensor. Its view has no address until `copy_to_host` has been called."""
    storage = tensor.untyped_storage()
    number = pickler.add_view(view_of(tensor, storage, 0))
    noted = pickler.notes.setdefault(_NOTED, {})
    noted.setdefault(torch_internals.storage_id(storage), []).append(number)
    return _rebuild, (number, str(tensor.device), *layout)


def copy_to_host(pickler: BasePickler) -> Counter[str]:
    """Replace a pickler's GPU views with views of host copies. Return the bytes by device."""
    copied: Counter[str] = Counter()
    groups = pickler.notes.pop(_NOTED, {}).values()
    plans = [(numbers, *plan([pickler.views[n] for n in numbers])) for numbers in groups]
    require_room(sum(region.size for _, regions, _ in plans for region in regions))
    for numbers, regions, positions in plans:
        copies = [_host_copy(region) for region in regions]
        for number, (at, offset, _) in zip(numbers, positions, strict=True):
            old = pickler.views[number]
            tensor: Any = old.keep
            layout = tensor.dtype, tensor.shape, tensor.stride(), 0
            on_host = torch_internals.tensor_on(copies[at], offset // old.itemsize, *layout)
            new = pickler.views[number] = host_view_of(on_host, copies[at])
            new.label, new.remote = old.label, old.remote
        copied[str(tensor.device)] += sum(region.size for region in regions)
    return copied


def _host_copy(region: Region) -> Any:
    part = bytes_of(region.view.owner)[region.address : region.address + region.size]
    return part.to("cpu", copy=True).untyped_storage()


def _rebuild(view: int, device: str, dtype: Any, shape: Any, strides: Any, bits: int) -> Any:
    torch = sys.modules["torch"]  # Unpickling `dtype` has imported it.
    unpacker = current_unpacker.get()
    position, row, memory = unpacker.locate(view)
    if (key := (_NOTED, position.region)) not in unpacker.rebuilt:
        moved = torch.frombuffer(memory, dtype=torch.uint8).to(device, copy=True)
        unpacker.rebuilt[key] = moved.untyped_storage()
        if row.label:  # Items have no label, and must not stay alive.
            unpacker.receiver.gpu_copies.append((row.label, moved, memory))
    layout = dtype, shape, None if position.gathered else strides, bits
    offset = position.offset // dtype.itemsize
    return torch_internals.tensor_on(unpacker.rebuilt[key], offset, *layout)


def written_labels(copies: Iterable[tuple[str, Any, Any]]) -> set[str]:
    """Return the labels of the `Endpoint.gpu_copies` that differ from the bytes that arrived."""
    labels = set()
    with contextlib.suppress(RuntimeError):  # The CUDA context may have failed.
        for label, on_gpu, arrived in copies:
            if label not in labels and not all(
                equal(part.data_ptr(), address_of(arrived) + start, len(part))
                for start, part in host_slices(on_gpu)
            ):
                labels.add(label)
    return labels
