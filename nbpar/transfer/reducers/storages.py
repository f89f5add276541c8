"""This module makes torch storages on the shared heap.

torch does not know that they are shared. Left alone, ``share_memory_()`` and its queues would
copy one to /dev/shm, and later writes would no longer be seen by the other processes.
"""

import functools
import weakref
from typing import Any

from nbpar import system
from nbpar.system import file_ranges
from nbpar.transfer.memory import shared_heap


def heap_storage(memory: memoryview | bytearray) -> Any:
    import torch

    _register_queue_reducer()
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # Calling the weak reference gives the storage, and makes no cycle that would delay freeing.
    storage.share_memory_ = weakref.ref(storage)
    storage.is_shared = _always_shared
    return storage


def _always_shared() -> bool:
    return True


@functools.cache
def _register_queue_reducer() -> None:
    from multiprocessing.reduction import ForkingPickler

    import torch
    from torch.multiprocessing.reductions import reduce_storage

    def reduce(storage: Any) -> Any:
        if storage.device.type != "cpu" or not shared_heap.holds(storage.data_ptr()):
            return reduce_storage(storage)
        (ref,), (lock,) = shared_heap.refs_to([(storage.data_ptr(), storage.nbytes())], 0)
        return _rebuild, (ref, file_ranges.export(lock))

    ForkingPickler.register(torch.UntypedStorage, reduce)


def _rebuild(ref: shared_heap.SharedRef, exported: Any) -> Any:
    return heap_storage(ref.attach(system.Handle(exported.detach())))
