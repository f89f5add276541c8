"""These reducers send tensors as views of regions, or of memory that torch itself has shared."""

import contextlib
import ctypes
import sys
from typing import Any

from nbpar import system
from nbpar.adapters import torch_internals
from nbpar.adapters.torch_internals import tensor_on, with_state
from nbpar.system import pages
from nbpar.system.address import address_of
from nbpar.transfer.code.variables import identity
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.views import IN_HEAP, SMALL, TORCH
from nbpar.transfer.payload import current_unpacker
from . import gpu_tensors, storages
from .base import BasePickler, Discard
from .tensor_views import bytes_of, checksum, host_view_of


class _StorageHandle(system.Handle):
    """This is a descriptor that belongs to a torch storage, and so is not closed here."""

    __slots__ = ("storage",)
    storage: object

    def __del__(self, *_: object) -> None:
        pass


def reduce_tensor(pickler: BasePickler, tensor: Any) -> Any:
    torch = sys.modules["torch"]
    kind = type(tensor)
    if kind is not torch.Tensor and not _is_simple_subclass(kind, torch):
        return NotImplemented
    if tensor.requires_grad:
        if tensor.grad_fn is not None:
            pickler.caution("has a grad_fn, so it arrives detached: gradients cannot flow back")
            return identity, (tensor.detach(),)
        if torch_internals.has_hooks(tensor):
            pickler.caution(
                "has hooks, which cannot travel, so it arrives detached and gets no gradient. "
                "Remove them, or register them in the function that the workers run"
            )
            return with_state, (tensor.detach(), kind, False, None, vars(tensor))
    on_gpu = gpu_tensors.is_on_gpu(tensor)
    if not (tensor.is_cpu or on_gpu) or tensor.layout is not torch.strided or tensor.is_nested:
        if tensor.grad is None:
            return NotImplemented
        return _reduce_with_state(tensor.detach(), tensor)
    if kind is not torch.Tensor or tensor.requires_grad or tensor.grad is not None or vars(tensor):
        return _reduce_with_state(torch.Tensor.detach(tensor).as_subclass(torch.Tensor), tensor)
    if tensor.is_quantized:
        return _reduce_quantized(pickler, tensor)

    bits = tensor.is_conj() + 2 * tensor.is_neg()
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride(), bits
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return _rebuild_empty, (*layout, str(tensor.device))
    if on_gpu:
        if isinstance(pickler.sink, Discard):
            return _reduce_to_compare(pickler, tensor, layout)
        return gpu_tensors.reduce(pickler, tensor, layout)
    by_torch = storage.is_shared() and not shared_heap.holds(storage.data_ptr())
    if by_torch and (shared := _shared_by_torch(pickler, storage)):
        return rebuild_torch_shared, (shared, tensor.storage_offset(), *layout)
    return _rebuild, (pickler.add_view(host_view_of(tensor, storage)), *layout)


def _reduce_quantized(pickler: BasePickler, tensor: Any) -> Any:
    """Reduce a quantized tensor to a tensor of the integers in it, which travels as any other."""
    torch, storage = sys.modules["torch"], tensor.untyped_storage()
    place = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    if tensor.dtype in (torch.quint4x2, torch.quint2x4):  # Several elements are in each byte.
        integers, own_place = bytes_of(storage), place
    else:
        dtype = torch.int32 if tensor.dtype == torch.qint32 else torch.uint8
        integers, own_place = tensor_on(storage, place[0], dtype, *place[1:], 0), None
    parameters = torch_internals.quantizer_of(tensor)
    if isinstance(pickler.sink, Discard):
        # A quantized module unpacks its weights anew for each pickle, so addresses would differ.
        return _reduce_to_compare(pickler, integers, (tensor.dtype, place, parameters))
    return torch_internals.quantized_on, (integers, own_place, tensor.dtype, parameters)


def _reduce_to_compare(pickler: BasePickler, tensor: Any, layout: Any) -> Any:
    """Reduce a tensor for a pickle that is never opened, where its address cannot stand for it."""
    # The sinks that compare pickles have a deadline. The others need nothing of the data.
    deadline = getattr(pickler.sink, "deadline", None)
    return tuple, ((layout, deadline and checksum(tensor, deadline)),)


def reduce_for_changes(pickler: BasePickler, tensor: Any) -> Any:
    """Reduce a tensor for the lost-write check.

    Writes to a shared tensor are not lost, and its gradient is only a step towards them. Private
    attributes do not count, since torch's compiler marks the tensors that it has seen.
    """
    if tensor.requires_grad and tensor.layout is sys.modules["torch"].strided:
        with contextlib.suppress(RuntimeError, ValueError):  # It has no storage.
            # In a worker, is_shared() is true only for what was shared in the notebook.
            address = tensor.data_ptr()
            if shared_heap.holds(address) or (tensor.is_cpu and tensor.is_shared()):
                return int, (address,)
    reduction = reduce_tensor(pickler, tensor)
    if reduction is NotImplemented or reduction[0] is not with_state:
        return reduction
    plain, kind, requires_grad, grad, attributes = reduction[1]
    public = {name: value for name, value in attributes.items() if name[:1] != "_"}
    if kind is type(plain) and not (requires_grad or public) and grad is None:
        return reduce_tensor(pickler, plain)
    return with_state, (plain, kind, requires_grad, grad, public)


def _is_simple_subclass(kind: Any, torch: Any) -> bool:
    return bool(
        kind.__reduce_ex__ in (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)
        and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not hasattr(kind, "__slots__")
        and getattr(kind, "__getstate__", None) is getattr(torch.Tensor, "__getstate__", None)
    )


def _reduce_with_state(plain: Any, tensor: Any) -> Any:
    return with_state, (plain, type(tensor), tensor.requires_grad, tensor.grad, vars(tensor))


def _rebuild_empty(dtype: Any, shape: Any, strides: Any, bits: int, device: str = "cpu") -> Any:
    return sys.modules["torch"].empty_strided(shape, strides, dtype=dtype, device=device)


def _rebuild(view: int, dtype: Any, shape: Any, strides: Any, bits: int) -> Any:
    torch = sys.modules["torch"]  # Unpickling `dtype` has imported it.
    unpacker = current_unpacker.get()
    position, row, memory = unpacker.locate(view)
    # An offset counts whole elements, and a region shared with numpy can start anywhere.
    offset, skew = divmod(position.offset, dtype.itemsize)
    if (storage := unpacker.rebuilt.get((position.region, skew))) is None:
        if row.kinds & IN_HEAP:
            storage = storages.heap_storage(memory[skew:])
        elif len(memory) <= SMALL and row.kinds == TORCH and not skew:
            storage = torch.UntypedStorage(len(memory), device="cpu")
            ctypes.memmove(storage.data_ptr(), address_of(memory), len(memory))
        elif strides == (1,) and not bits and shape[0] * dtype.itemsize == len(memory):
            tensor = torch.frombuffer(memory, dtype=dtype)  # It is the whole region as it is.
            unpacker.rebuilt[position.region, skew] = tensor.untyped_storage()
            return tensor
        else:
            storage = torch.frombuffer(memory, dtype=torch.uint8, offset=skew).untyped_storage()
        unpacker.rebuilt[position.region, skew] = storage
    return tensor_on(storage, offset, dtype, shape, None if position.gathered else strides, bits)


def _shared_by_torch(pickler: BasePickler, storage: Any) -> Any:
    """Describe a shared storage once for each pickle, and add its descriptor to the handles."""
    if (key := ("storage", torch_internals.storage_id(storage))) not in pickler.notes:
        pickler.keep.append(storage)
        shared = torch_internals.describe_shared(storage)
        if shared and shared[0] == "file" and torch_internals.names_private_files():
            shared = shared if pages.is_known_to_be_shared(storage.data_ptr()) else None
        elif shared and shared[0] == "fd":
            handle = _StorageHandle(shared[1])
            handle.storage = storage
            pickler.handles.append(handle)
            shared = "fd", len(pickler.handles) - 1, shared[2]
        pickler.notes[key] = shared
    return pickler.notes[key]


def rebuild_torch_shared(shared: tuple[Any, ...], offset: int, *layout: Any) -> Any:
    unpacker = current_unpacker.get()
    if shared not in unpacker.rebuilt:
        how, what, *rest = shared
        what = unpacker.handles[what].value if how == "fd" else what
        unpacker.rebuilt[shared] = torch_internals.attach_shared(how, what, *rest)
    return tensor_on(unpacker.rebuilt[shared], offset, *layout)
