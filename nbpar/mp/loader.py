"""This module holds what is particular to a DataLoader's workers."""

import sys
import weakref
from typing import Any

from nbpar.transfer.sender import Sender

#: These arguments are the same for all of a loader's workers, and may be large.
COMMON = {"dataset": "dataset", "collate_fn": "collate_fn", "init_fn": "worker_init_fn"}

#: This maps an epoch's result queue to the sender that has pickled the common arguments.
senders: weakref.WeakKeyDictionary[Any, Sender] = weakref.WeakKeyDictionary()


def arguments_of(process: Any) -> dict[str, Any] | None:
    """Return the arguments by name, if the process is a DataLoader's worker."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if loop is None or process._target is not loop:
        return None
    arguments = dict(zip(loop.__code__.co_varnames, process._args, strict=False))
    return arguments if {*COMMON, "data_queue", "worker_id"} <= arguments.keys() else None


def collate_in_ordinary_memory() -> None:
    """Keep the default collate from putting each batch in /dev/shm, with its own descriptor."""
    storage = sys.modules["torch"].UntypedStorage
    storage._new_shared = classmethod(lambda cls, size, *, device="cpu": cls(size, device=device))
