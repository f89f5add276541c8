"""This adapter reaches the private parts of torch's tensors, storages and DataLoader."""

import os
import sys
from operator import attrgetter
from typing import Any

#: These return the tensor that a tensor is a view of, and a number that identifies a storage.
view_base, storage_id = attrgetter("_base"), attrgetter("_cdata")
#: These arguments, which may be large, are the same for all of a DataLoader's workers.
LOADER_COMMON = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}


def has_hooks(tensor: Any) -> bool:
    return bool(tensor._backward_hooks or getattr(tensor, "_post_accumulate_grad_hooks", None))


def with_state(plain: Any, kind: Any, requires_grad: bool, grad: Any, attributes: Any) -> Any:
    import torch

    if kind is torch.Tensor:
        tensor = plain.requires_grad_(requires_grad)
    else:
        tensor = torch.Tensor._make_subclass(kind, plain, requires_grad)
    if grad is not None:
        tensor.grad = grad
    vars(tensor).update(attributes)
    return tensor


def tensor_on(storage: Any, offset: int, dtype: Any, shape: Any, strides: Any, bits: int) -> Any:
    """Return a view of a storage. Bit 1 of ``bits`` conjugates it, and bit 2 negates it."""
    torch = sys.modules["torch"]
    tensor = torch.empty(0, dtype=dtype, device="cpu")
    tensor.set_(storage, offset, shape, *(() if strides is None else (strides,)))
    if bits & 1:
        tensor = tensor.conj()
    return tensor._neg_view() if bits & 2 else tensor


def describe_shared(storage: Any) -> tuple[Any, ...] | None:
    """Return the arguments for `attach_shared`, or None for a private file that `is_shared()`."""
    from torch.multiprocessing import reductions

    try:
        fd = storage._get_shared_fd()
    except RuntimeError:
        # torch uses its "file_system" strategy, under which this call only reads the name.
        manager, name, size = storage._share_filename_cpu_()
        reductions.shared_cache[name] = reductions.StorageWeakRef(storage)
        return "name", name, size, manager
    if fd < 0:
        path = getattr(storage, "filename", None)
        return ("file", os.path.abspath(path), storage.nbytes()) if path else None
    reductions.shared_cache[reductions.fd_id(fd)] = reductions.StorageWeakRef(storage)
    return "fd", fd, storage.nbytes()


def attach_shared(how: str, what: Any, size: int, manager: Any = None) -> Any:
    import torch
    from torch.multiprocessing import reductions

    kind = torch.UntypedStorage
    if how == "file":
        return kind.from_file(what, True, size)
    key = reductions.fd_id(what) if how == "fd" else what
    storage = reductions.storage_from_cache(kind, key)
    if storage is None:
        if how == "fd":
            storage = kind._new_shared_fd_cpu(what, size)
        else:
            storage = kind._new_shared_filename_cpu(manager, what, size)
        reductions.shared_cache[key] = reductions.StorageWeakRef(storage)
    return storage


def loader_arguments(process: Any) -> dict[str, Any] | None:
    """Return the arguments by name, if the process is a DataLoader's worker."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if loop is None or process._target is not loop:
        return None
    arguments = dict(zip(loop.__code__.co_varnames, process._args, strict=False))
    return arguments if {*LOADER_COMMON, "data_queue", "worker_id"} <= arguments.keys() else None


def collate_in_ordinary_memory() -> None:
    """Keep the default collate from putting each batch in /dev/shm, with its own descriptor."""
    storage = sys.modules["torch"].UntypedStorage
    storage._new_shared = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))
