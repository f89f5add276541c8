"""torch storages on `nbpar.share`'s memory.

torch does not know that they are shared. Left alone, ``share_memory_()`` and its queues would
copy one to /dev/shm, and later writes would no longer be seen by the other processes.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

from nbpar import system
from nbpar.system import file_ranges
from nbpar.transfer.memory import shared_heap


def attached(memory: memoryview | bytearray) -> Any:
    import torch

    _teach_queues()
    storage = torch.frombuffer(memory, dtype=torch.uint8).untyped_storage()
    # Calling the weak reference gives the storage, and makes no cycle that would delay freeing.
    storage.share_memory_ = weakref.ref(storage)
    storage.is_shared = _yes
    return storage


def _yes() -> bool:
    return True


@functools.cache
def _teach_queues() -> None:
    from multiprocessing.reduction import ForkingPickler

    import torch
    from torch.multiprocessing.reductions import reduce_storage

    def reduce(storage: Any) -> Any:
        if storage.device.type != "cpu" or not shared_heap.holds(storage.data_ptr()):
            return reduce_storage(storage)
        (loan,), (lease,) = shared_heap.lend([(storage.data_ptr(), storage.nbytes())], 0)
        return _rebuild, (loan, file_ranges.export(lease))

    ForkingPickler.register(torch.UntypedStorage, reduce)


def _rebuild(loan: shared_heap.SharedRef, exported: Any) -> Any:
    return attached(loan.attach(system.Handle(exported.detach())))
