"""What is particular to a DataLoader's workers."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from nbpar.transfer.sender import Sender

#: The arguments that are the same for all of a loader's workers, and may be large.
COMMON = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}

#: By an epoch's result queue: the common arguments, pickled once.
senders: weakref.WeakKeyDictionary[Any, Sender] = weakref.WeakKeyDictionary()


def arguments_of(process: Any) -> dict[str, Any] | None:
    """The arguments by name, if this is a DataLoader's worker."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if loop is None or process._target is not loop:
        return None
    arguments = dict(zip(loop.__code__.co_varnames, process._args, strict=False))
    return arguments if {*COMMON, "data_queue", "worker_id"} <= arguments.keys() else None


def collate_in_ordinary_memory() -> None:
    """The default collate allocates each batch in /dev/shm, with a descriptor that lives as long
    as the batch. Our queue moves ordinary memory with neither."""
    storage = sys.modules["torch"].UntypedStorage
    storage._new_shared = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))
