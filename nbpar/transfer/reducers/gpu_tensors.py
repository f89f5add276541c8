"""These reducers send tensors that are on a GPU, by way of host memory.

torch's own pickle holds the whole storage for each view of it, so the views arrive large and
apart. Here, a tensor is at first only noted, as a range of its storage. When the pickle is complete,
`copy_to_host` copies each range that is in use once, and the copies travel as CPU tensors do. The
receiver moves each to the GPU once, and makes the views on it.

CUDA can share memory between processes, but not on Windows, and only while the sender lives. So
each receiver gets a copy of its own, and a tensor that the user meant to share is refused.
"""

import sys
from collections import Counter
from typing import Any

from nbpar.adapters import torch_internals
from nbpar.transfer.memory.segment_cache import require_room
from nbpar.transfer.memory.views import Region, plan
from nbpar.transfer.payload import current_unpacker
from .base import BasePickler, Unsendable
from .tensor_views import bytes_of, host_view_of, view_of

_DEVICE_TYPES = ("cuda", "mps")
#: Under this key, a pickler's notes have the numbers of its GPU views, by the id of their storage.
_NOTED = "GPU views"


def is_on_gpu(tensor: Any) -> bool:
    return tensor.device.type in _DEVICE_TYPES


def refuse_if_shared(tensor: Any) -> None:
    if torch_internals.was_asked_to_share(tensor.untyped_storage()):
        raise Unsendable(
            f"is on {tensor.device} and had share_memory() called on it, but each process gets a "
            "copy of GPU memory, so writes to it would be lost",
            "To share writes, share it on the CPU: model.cpu().share_memory(). If the workers only "
            "read it, leave out the share_memory() call and make it again.",
        )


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
    position, _, memory = unpacker.locate(view)
    if (key := (_NOTED, position.region)) not in unpacker.rebuilt:
        moved = torch.frombuffer(memory, dtype=torch.uint8).to(device, copy=True)
        unpacker.rebuilt[key] = moved.untyped_storage()
    layout = dtype, shape, None if position.gathered else strides, bits
    offset = position.offset // dtype.itemsize
    return torch_internals.tensor_on(unpacker.rebuilt[key], offset, *layout)
