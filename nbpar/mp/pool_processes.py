"""This module gives each of a pool's warm workers the `Process` object that a standard pool has.

Programs and libraries find those in `active_children()` and in `Pool._pool`, to watch the workers
or to end them.
"""

import signal
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from nbpar import system
from nbpar.runtime.common import background
from nbpar.runtime.futures.calls import CallScheduler, WorkerRoster
from nbpar.runtime.futures.dispatcher import Dispatcher
from nbpar.runtime.run.scheduler import POLL_SECONDS
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.runtime.run.worker_handle import Phase, WorkerHandle
from . import identity
from .signals import Signals

#: When a pool is terminated, an initializer that is still running gets this many seconds to end.
_INITIALIZER_GRACE_SECONDS = 0.5
SHORT_POLL_SECONDS = 0.002


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        background.tick()
        time.sleep(SHORT_POLL_SECONDS)


class _LazySentinel:
    """This is a process's sentinel. Few programs wait for one, so it is only opened on demand."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._real: system.Sentinel | None = None
        self._is_set = False

    def set(self) -> None:
        with self._lock:
            self._is_set = True
            if self._real:
                self._real.set()

    def __index__(self) -> int:
        with self._lock:
            if self._real is None:
                self._real = system.Sentinel()
                if self._is_set:
                    self._real.set()
            return self._real.value

    if system.PIPES_CARRY_HANDLES:  # Windows would take an object with a `fileno` for a pipe.
        fileno = __index__


class BorrowedPopen(Signals):
    """Through this object, a `Process` signals and waits for a worker that its pool has borrowed.

    For the `Process`, the worker has exited once the pool has given it back.
    """

    def __init__(self, child: Any) -> None:
        self.child = child
        self.returncode: int | None = None
        self.ended = _LazySentinel()

    @property
    def pid(self) -> int:
        wait_until(lambda: self.child.pid or self.poll() is not None)
        return int(self.child.pid)

    def poll(self, flag: int = 0) -> int | None:
        return self.child.exit_code() if self.returncode is None else self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        wait_until(lambda: self.poll() is not None or time.monotonic() >= deadline)
        return self.poll()

    def running_pid(self) -> int:
        pid = self.pid
        return pid if self.poll() is None else 0

    def close(self) -> None:
        """Do nothing, since the pool owns the worker."""


class PoolProcesses(WorkerRoster):
    """This holds a pool's `Process` objects. ``make`` returns a new one that is never started."""

    finish = staticmethod(identity.finish)

    def __init__(self, make: Callable[[], Any], first: Any, package: Any) -> None:
        self._make, self._unused, self._package = make, [first], package
        #: By rank, the process of the latest worker, and that of the worker that comes next.
        self.current: dict[int, Any] = {}
        self._next: dict[int, Any] = {}
        self._serving: dict[WorkerHandle, tuple[Any, BorrowedPopen]] = {}

    def prepare(self, rank: int) -> Any:
        if rank not in self._next:
            self._next[rank] = self._unused.pop() if self._unused else self._make()
        return identity.Identity.of(self._next[rank]).assumed

    def joined(self, handle: WorkerHandle) -> None:
        if process := self._next.pop(handle.rank, None):
            popen = process._popen = BorrowedPopen(handle.worker.child)
            process._sentinel = popen.ended
            self.current[handle.rank], self._serving[handle] = process, (process, popen)
            self._package._children.add(process)

    def left(self, handle: WorkerHandle, *, cleanly: bool) -> None:
        if handle in self._serving:
            process, popen = self._serving.pop(handle)
            code = popen.poll()
            popen.returncode = code if code is not None else 0 if cleanly else -signal.SIGTERM
            popen.ended.set()
            self._package._children.discard(process)


class PoolDispatcher(Dispatcher):
    """This is a pool's dispatcher. It ends its workers' work as a standard pool would."""

    def use(self, processes: PoolProcesses) -> None:
        self._processes = self._calls.roster = processes

    def serve(self, driver: WorkerDriver) -> None:
        super().serve(driver)
        scheduler, workers = cast(CallScheduler, driver.scheduler), driver.run.workers
        while self.closed and not self._aborted and scheduler.finish_workers():
            driver.step(POLL_SECONDS)
        # An initializer may be the worker's whole job, and never return.
        deadline = time.monotonic() + _INITIALIZER_GRACE_SECONDS
        while self._runner.initializer and (loading := workers.having(Phase.LOADING)):
            if time.monotonic() > deadline:
                workers.dismiss(loading[0])
            else:
                driver.step(SHORT_POLL_SECONDS)
        for handle in workers.handles:
            self._processes.left(handle, cleanly=handle.phase is not Phase.BUSY)

    def on_end(self, driver: WorkerDriver, error: BaseException | None) -> None:
        for handle in driver.run.workers.handles:
            self._processes.left(handle, cleanly=False)
        super().on_end(driver, error)
