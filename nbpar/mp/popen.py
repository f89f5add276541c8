"""This module runs a `multiprocessing.Process` as a background run of one new worker."""

import atexit
import contextlib
import dataclasses
import math
import multiprocessing.util
import sys
import threading
import traceback
import weakref
from collections.abc import Sequence
from typing import Any, cast

from nbpar import system
from nbpar.adapters.torch_internals import LOADER_COMMON, loader_arguments
from nbpar.errors import ForkBombError, MemoryLimitError
from nbpar.runtime.common import background
from nbpar.runtime.common.background import RunThread
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.common.user_frames import hidden_frames
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.run.chunk import Chunk
from nbpar.runtime.run.events import Reply, WorkerLost
from nbpar.runtime.run.feed import Feed
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.run.scheduler import POLL_SECONDS, RankScheduler
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.runtime.run.worker_group import WorkerGroup
from nbpar.runtime.run.worker_handle import Phase
from nbpar.transfer.sender import Sender
from . import queues
from .process_main import ProcessMain
from .signals import Signals

#: The errors of the latest processes that failed before their work began, and how many may.
_failed_starts: list[str] = []
_MOST_FAILED_STARTS = 10
_RUNNING_POLL_SECONDS = 0.25
#: This maps a DataLoader's result queue to the sender that has pickled its common arguments.
_loader_senders: weakref.WeakKeyDictionary[Any, Sender] = weakref.WeakKeyDictionary()


class _ProcessLease(Lease):
    """This gives a run one new worker, which is never replaced or reused."""

    replaceable = False

    def __init__(self, title: str, loader_queue: Any = None) -> None:
        super().__init__()
        self.title, self._loader_queue = title, loader_queue

    def new_sender(self, task: Task, options: Options) -> Sender:
        sender = super().new_sender(task, options)
        sender.sockets = True
        if self._loader_queue is None:
            return sender
        return _loader_senders.setdefault(self._loader_queue, sender)

    def acquire(self, count: int, options: Options, into: list[Worker]) -> None:
        POOL.lease(count, options, into, fresh=True)

    def define(self, task: Task, sender: Sender) -> None:
        if not sender.definitions:  # An earlier worker of the same loader may have done it.
            task.define(sender)

    def keep_warm(self, clean: list[Worker], sender: Sender, *, failed: bool) -> Sequence[Worker]:
        return ()


class _Work(Feed):
    def name(self, index: int, item: Any) -> str:
        return "its work"


class _ProcessScheduler(RankScheduler):
    """This sends the process its one item. The run always ends in an error that says how."""

    shows_progress = False
    follows_seeds = False  # A loader's workers must leave the notebook's generator alone.

    def __init__(self, task: Task, item: Any) -> None:
        super().__init__(1)
        # The item is held to the end, so that its locks keep their names until the child has them.
        self.feed, self._task, self._item = _Work([[None]]), task, item
        self.unsent: Chunk | None = None
        #: Whether the worker began the process's work, and then ended.
        self.exited = False

    def start(self, workers: WorkerGroup) -> None:
        self._workers = workers
        self.unsent = Chunk(0, [None], {0: workers.sender.pack(self._item, "the process")})

    def dispatch(self) -> None:
        if (chunk := self.unsent) and (idle := self._workers.having(Phase.IDLE)):
            _failed_starts.clear()
            self._workers.send_chunk(idle[0], chunk, math.inf)
            # The kernel's copies of the child's descriptors must go, or its pipes never close.
            self.unsent, chunk.snapshots = None, {}
            if self._item is None:  # A loader's other workers still need the values.
                self._workers.sender.forget_values()
                self._task.function, self._task.arguments = id, ()

    def handle(self, events: Sequence[Reply | WorkerLost]) -> None:
        for event in events:
            if isinstance(event, Reply):
                raise self._unpack(event, 0)[1][0]
            self.exited = True
            raise event.error


def _driver_for(process: Any) -> WorkerDriver:
    namespace, rank = vars(sys.modules["__main__"]), STATE.rank
    copy = object.__new__(type(process))  # `start` deletes the original's target and arguments.
    vars(copy).update(vars(process))
    if arguments := loader_arguments(process):
        common = {name: arguments.pop(name) for name in LOADER_COMMON}
        copy._args, copy._kwargs = (), arguments
        named = [(value, LOADER_COMMON[name]) for name, value in common.items()]
        task, item, threads = Task(ProcessMain(None, common, rank), namespace, named), copy, 1
        lease = _ProcessLease(f"loader {arguments['worker_id']}", arguments["data_queue"])
    else:
        if args := process._args:
            queues.convert_call_queue(args[0])
        named = [(process._target, "target"), *((arg, f"args[{i}]") for i, arg in enumerate(args))]
        task = Task(ProcessMain(copy, {}, rank), namespace, [*named, (copy, "process")])
        item, threads = None, max(1, system.granted_cpus() // rank.siblings)
        lease = _ProcessLease(process.name)
    threads = DEFAULTS.options.threads or threads
    options = dataclasses.replace(DEFAULTS.options, timeout=None, seed=None, threads=threads)
    scheduler = _ProcessScheduler(task, item)
    return WorkerDriver(task, scheduler, options.with_(workers=1), lease, background=True)


def _stop_endless_restarts() -> None:
    """Raise if processes keep failing to start. A standard pool would replace them for ever."""
    if len(_failed_starts) >= _MOST_FAILED_STARTS:
        first, _failed_starts[:] = _failed_starts[0], []
        raise ForkBombError(
            f"{_MOST_FAILED_STARTS} processes in a row failed to start. The first: {first}"
        )


class Popen(Signals):
    """Through this object, `multiprocessing` starts, signals and waits for a process."""

    method = "spawn"

    def __init__(self, process: Any) -> None:
        self.returncode: int | None = None
        self._ended = threading.Event()
        self._sentinel = system.Sentinel()
        self.sentinel = self._sentinel.value
        with hidden_frames():
            background.tick()
            _stop_endless_restarts()
            try:
                _driver_for(process).start_thread(self, "nbpar-process")
            except BaseException:
                if hasattr(self, "_child"):  # The caller gets no object with which to end it.
                    self.kill()
                raise
        background.on_interrupt(self.interrupt)

    def on_start(self, driver: WorkerDriver, thread: RunThread) -> None:
        self._child = driver.run.workers.handles[0].worker.child

    def serve(self, driver: WorkerDriver) -> None:
        scheduler = cast(_ProcessScheduler, driver.scheduler)
        while True:
            scheduler.dispatch()
            driver.step(POLL_SECONDS if scheduler.unsent else _RUNNING_POLL_SECONDS)

    def on_end(self, driver: WorkerDriver, error: BaseException | None) -> None:
        assert error is not None
        workers, exited = driver.run.workers, cast(_ProcessScheduler, driver.scheduler).exited
        [handle] = workers.handles
        died = handle.phase is Phase.GONE or workers.guard_error
        code = handle.worker.child.exit_code() if died else None
        # A process that lives on after an interrupt may still crash, and that must be shown.
        was_stopped = self.was_terminated or (
            self.signalled and (not exited or code in (None, -self.signalled))
        )
        if isinstance(error, (ForkBombError, MemoryLimitError)):
            background.CELL.errors.append(error.with_traceback(None))
        elif not was_stopped and not (exited and code is not None and 0 <= code < 256):
            _failed_starts.extend([] if exited else [str(error)])
            # Nobody is waiting to catch the error, so it is shown as a standard child's would be.
            with contextlib.suppress(BaseException), hidden_frames():
                raise error
            lines = "".join(traceback.format_exception(error)).splitlines()
            driver.run.console.write("stderr", "".join(f"{handle.label}{s}\n" for s in lines))
        if code is None:
            code = 1
        elif self.was_terminated and code == self.signalled:
            code = -code  # Windows has no signals, and gives the number as an exit code.
        self.returncode = code
        self._sentinel.set()
        self._ended.set()

    @property
    def pid(self) -> int:
        while not self._child.pid and not self._ended.wait(0.001):
            pass
        return self._child.pid

    def poll(self, flag: int = 0) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        with hidden_frames():
            background.wait(self._ended.wait, timeout)
        return self.returncode

    def running_pid(self) -> int:
        pid = self.pid
        return pid if pid and not self._ended.is_set() and self._child.running() else 0

    def close(self) -> None:
        self._ended.wait()
        del self._sentinel


@atexit.register
def _wait_for_children() -> None:
    """Wait for the processes now. `multiprocessing` might only do so after the pool has ended."""
    vars(multiprocessing.util)["_exit_function"]()
