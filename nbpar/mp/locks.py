"""Locks whose names the supervisor removes, even after the kernel is killed.

The stock ones leave that to a tracker in the kernel's process group, which dies with the kernel.
"""

from __future__ import annotations

import _multiprocessing
import os
from multiprocessing import synchronize, util
from typing import TYPE_CHECKING, Any

from nbpar import system
from nbpar.system import named_resources

if TYPE_CHECKING:
    from nbpar.runtime.pool.local import LocalPool

_RECURSIVE, _SEMAPHORE = 0, 1
_LARGEST = vars(synchronize)["SEM_VALUE_MAX"]


def _pool() -> LocalPool:
    """Return the pool. A worker that only uses locks from elsewhere never loads it."""
    from nbpar.runtime.pool.local import POOL

    return POOL


def own(holder: object, resource: named_resources.NamedResource) -> None:
    """Remove a name when its holder is gone, or this process is."""
    _pool().track(resource, exists=True)
    util.Finalize(holder, _remove, (resource,), exitpriority=-10)


def _remove(resource: named_resources.NamedResource) -> None:
    named_resources.remove(resource)
    _pool().track(resource, exists=False)


def _open(lock: Any, kind: int, value: int, largest: int) -> None:
    named = system.NAMES_OUTLIVE_PROCESSES
    name = (
        f"/{named_resources.prefix(_pool().supervisor_pid() if named else 0)}{os.urandom(6).hex()}"
    )
    lock._is_fork_ctx = False
    lock._semlock = vars(_multiprocessing)["SemLock"](kind, value, largest, name, not named)
    lock._make_methods()
    if named:
        util.register_after_fork(lock, lambda forked: forked._semlock._after_fork())
        own(lock, ("semaphore", name))


class Lock(synchronize.Lock):
    def __init__(self) -> None:
        _open(self, _SEMAPHORE, 1, 1)


class RLock(synchronize.RLock):
    def __init__(self) -> None:
        _open(self, _RECURSIVE, 1, 1)


class Semaphore(synchronize.Semaphore):
    def __init__(self, value: int = 1) -> None:
        _open(self, _SEMAPHORE, value, _LARGEST)


class BoundedSemaphore(synchronize.BoundedSemaphore):
    def __init__(self, value: int = 1) -> None:
        _open(self, _SEMAPHORE, value, value)
