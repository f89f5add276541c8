"""This module makes a pool's warm worker look, from the inside, like a process of that pool.

Programs use `current_process()` to pick a GPU, a seed or a file name, and libraries use it to
decide whether they may start processes of their own.
"""

import contextlib
import itertools
import multiprocessing.util
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing import process
from typing import Any

from nbpar import system
from nbpar.runtime.common.state import STATE

#: The finalizer that waits for a queue's items to be sent has this priority. The lower ones remove
#: what lasts as long as the process does, such as its temporary folder.
_QUEUE_PRIORITY = -5


class _PoolWorker(process.BaseProcess):
    """This is what `current_process()` returns in a pool's worker.

    Its `daemon` is kept out of the standard place, where it would forbid starting processes.
    """

    daemon = False
    #: This is the number of the last finalizer that was made before the worker joined the pool.
    last_finalizer = 0


@dataclass
class Identity:
    """This is what a standard pool's worker would know about itself and its parent."""

    name: str
    numbers: tuple[int, ...]
    daemon: bool
    authkey: bytes
    parent_name: str
    parent_pid: int

    @classmethod
    def of(cls, worker: Any) -> "Identity":
        parent = worker._parent_name, worker._parent_pid
        return cls(worker.name, worker._identity, worker.daemon, bytes(worker.authkey), *parent)

    @contextlib.contextmanager
    def assumed(self) -> Iterator[None]:
        """Have `multiprocessing` describe this process in this way during the block."""
        current: Any = object.__new__(_PoolWorker)
        vars(current).update(vars(process.current_process()))
        current._name, current._identity, current.daemon = self.name, self.numbers, self.daemon
        current._parent_name, current._parent_pid = self.parent_name, self.parent_pid
        current._config = dict(current._config)
        current.authkey = self.authkey
        current.last_finalizer = next(vars(multiprocessing.util)["_finalizer_counter"])
        alive = system.Sentinel()  # This is never set, since a worker ends with its parent.
        parent = vars(process)["_ParentProcess"](self.parent_name, self.parent_pid, alive.value)
        with _described_as(process, current, parent):
            if fork := sys.modules.get("multiprocess.process"):
                copy_to(fork)
            yield


@contextlib.contextmanager
def _described_as(module: Any, current: object, parent: object) -> Iterator[None]:
    before = module._current_process, module._parent_process, module._process_counter
    module._current_process, module._parent_process = current, parent
    module._process_counter = itertools.count(1)
    try:
        yield
    finally:
        module._current_process, module._parent_process, module._process_counter = before


def copy_to(module: Any) -> None:
    """In a pool's worker, give the `process` module of a fork of `multiprocessing` the identity."""
    if isinstance(current := process.current_process(), _PoolWorker) and module is not process:
        STATE.run.cleanup.enter_context(_described_as(module, current, process.parent_process()))


def finish() -> bool:
    """Do what a standard worker does as it exits, and return whether there was anything to do.

    That is to run the finalizers that the pool's code registered, which also flush its queues.
    """
    current: Any = process.current_process()
    due = [
        (key, finalizer)
        for name in ("multiprocessing.util", "multiprocess.util")
        for key, finalizer in list(
            getattr(sys.modules.get(name), "_finalizer_registry", {}).items()
        )
        if key[0] is not None and key[0] >= _QUEUE_PRIORITY and finalizer._pid == os.getpid()
        if name != "multiprocessing.util" or key[1] > current.last_finalizer
    ]
    for _, finalizer in sorted(due, key=lambda pair: pair[0], reverse=True):
        try:
            finalizer()
        except Exception:
            sys.excepthook(*sys.exc_info())
    return bool(due)
