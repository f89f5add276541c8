"""These reducers refuse to send another host anything that several processes write to."""

import mmap
from typing import Any

from nbpar.transfer.memory import shared_heap
from . import arrays, tensors
from .base import BasePickler, Reducer, Unsendable

_PACKAGES = ("multiprocessing", "multiprocess")
_MODULES = ("synchronize", "queues", "connection", "shared_memory", "heap")
_ONE_MACHINE = {f"{package}.{module}" for package in _PACKAGES for module in _MODULES}
_SHARED = "is in shared memory, and writes to that cannot cross hosts"


def for_remote(reducer: Reducer, kind: type) -> Reducer:
    """Return what to use in place of ``reducer`` in a pickle that leaves this host."""
    if any(b.__module__ in _ONE_MACHINE or b.__name__ == "BaseProxy" for b in kind.__mro__):
        return _refuse
    if reducer is arrays.reduce_array:
        return _reduce_array
    return _reduce_tensor if reducer is tensors.reduce_tensor else reducer


def _refuse(_: BasePickler, obj: object) -> Any:
    raise Unsendable(
        f"is multiprocessing's {type(obj).__name__}, which cannot cross hosts",
        "Return the values from the workers instead, or run on this machine.",
    )


def _reduce_array(pickler: BasePickler, array: Any) -> Any:
    if array.flags.writeable and array.nbytes:
        if shared_heap.holds(arrays.array_address(array)):
            raise Unsendable(_SHARED, "Send a .copy() of it: each host holds that once too.")
        if _writes_to_file(array):
            raise Unsendable(
                "is a writable memory-mapped file, and writes to that cannot cross hosts",
                'Open it with mode "r", and return the results or store them with to=.',
            )
    return arrays.reduce_array(pickler, array)


def _writes_to_file(array: Any) -> bool:
    while (base := getattr(array, "base", None)) is not None:
        if isinstance(base, mmap.mmap):
            return getattr(array, "mode", None) in ("r+", "w+")
        array = base
    return False


def _reduce_tensor(pickler: BasePickler, tensor: Any) -> Any:
    views = len(pickler.views)
    reduction = tensors.reduce_tensor(pickler, tensor)
    by_torch = reduction is not NotImplemented and reduction[0] is tensors.rebuild_torch_shared
    if by_torch or any(shared_heap.holds(view.low) for view in pickler.views[views:]):
        raise Unsendable(_SHARED, "Send a .clone() of it: each host holds that once too.")
    return reduction
