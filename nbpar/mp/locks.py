"""These locks have names that the supervisor removes, even after the kernel is killed.

The standard ones leave that to a tracker in the kernel's process group, which dies with it.
"""

import _multiprocessing
import os
from multiprocessing import synchronize, util
from typing import Any

from nbpar import system
from nbpar.system import named_resources

_RECURSIVE, _SEMAPHORE = 0, 1
_LARGEST = vars(synchronize)["SEM_VALUE_MAX"]


def name_prefix() -> str:
    """Return what the name of a new semaphore or folder must start with."""
    from nbpar.runtime.pool.local import POOL

    return named_resources.prefix(POOL.supervisor_pid() if system.NAMES_OUTLIVE_PROCESSES else 0)


def remove_with(holder: object, resource: named_resources.NamedResource) -> None:
    """Remove a named resource when its holder is gone, or when this process is."""
    from nbpar.runtime.pool.local import POOL

    def remove() -> None:
        named_resources.remove(resource)
        POOL.track(resource, exists=False)

    POOL.track(resource, exists=True)
    util.Finalize(holder, remove, exitpriority=-10)


def _open(lock: Any, kind: int, value: int, largest: int) -> None:
    name, named = f"/{name_prefix()}{os.urandom(6).hex()}", system.NAMES_OUTLIVE_PROCESSES
    lock._is_fork_ctx = False
    lock._semlock = vars(_multiprocessing)["SemLock"](kind, value, largest, name, not named)
    lock._make_methods()
    if named:
        util.register_after_fork(lock, lambda forked: forked._semlock._after_fork())
        remove_with(lock, ("semaphore", name))


class Lock(synchronize.Lock):
    """This is a lock that processes share."""

    def __init__(self) -> None:
        _open(self, _SEMAPHORE, 1, 1)


class RLock(synchronize.RLock):
    """This is a shared lock that its holder may take again."""

    def __init__(self) -> None:
        _open(self, _RECURSIVE, 1, 1)


class Semaphore(synchronize.Semaphore):
    """This is a semaphore that processes share."""

    def __init__(self, value: int = 1) -> None:
        _open(self, _SEMAPHORE, value, _LARGEST)


class BoundedSemaphore(synchronize.BoundedSemaphore):
    """This is a shared semaphore that cannot rise above its first value."""

    def __init__(self, value: int = 1) -> None:
        _open(self, _SEMAPHORE, value, value)
