"""This module keeps a run open for an executor or a pool, and gives it calls as they come."""

import atexit
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, cast

from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.background import RunThread
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.run.notebook_seeds import NotebookSeeds
from nbpar.runtime.run.scheduler import POLL_SECONDS
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.runtime.worker.call_runner import CallRequest, CallRunner, SharedFunction, call_each
from nbpar.transfer.call_messages import CallMessage
from nbpar.transfer.reducers.rng import RepeatedGenerators
from nbpar.transfer.standalone import Backlog
from .calls import Call, CallFeed, CallScheduler, CellCalls, Future, describe_items

#: With no call running, the thread wakes this often to see whether it is still wanted.
_IDLE_POLL_SECONDS = 0.5


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


class Dispatcher:
    """This takes calls from any thread, and runs them in a background run.

    It closes when its ``owner`` is gone or Python exits, and with ``finishes`` it then lets its
    calls end first. If the run fails or has been idle for long, the next call starts a new one.
    """

    def __init__(
        self,
        owner: object,
        options: Options,
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
        calls_per_worker: int | None = None,
        *,
        finishes: bool = True,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        options.require_room(options.worker_count)
        self.options, self.finishes = options, finishes
        self._runner = CallRunner(initializer, tuple(initargs))
        self._calls_per_worker = calls_per_worker
        self._calls, self._cell = CallFeed(), CellCalls()
        self._backlog, self._repeats = Backlog(), RepeatedGenerators()
        self._lock = threading.RLock()
        self._numbers = itertools.count()
        self.closed = self._aborted = False
        #: The driver of the run that is taking calls.
        self.driver: WorkerDriver | None = None
        wake = weakref.WeakMethod(self._wake)
        self._owner = weakref.ref(owner, lambda _: (method := wake()) and method())
        self._thread: RunThread | None = None
        self._seeds: list[NotebookSeeds] = []
        _dispatchers.add(self)

    @property
    def backlog(self) -> int:
        """The number of calls that no worker has yet."""
        return len(self._calls.waiting)

    def share(self, function: Any) -> SharedFunction:
        """Pickle a function once, for many calls."""
        message = CallMessage.of_function(function, SEGMENT_CACHE)
        return SharedFunction(next(self._numbers), _name(function), message)

    def cell_calls(self) -> CellCalls | None:
        """Return what stands for the running cell's calls, if this is the cell's thread."""
        if not background.follow_cell():
            return None
        if not background.is_called_on_interrupt(self._cell.interrupt):
            self._cell = CellCalls()
            background.on_interrupt(self._cell.interrupt)
        return self._cell

    def submit(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shared: SharedFunction | None = None,
        cell: CellCalls | None = None,
    ) -> Future:
        """Pickle a call now, and queue it. ``shared`` is passed before the other arguments."""
        future = Future()
        self._require_open()
        background.tick()
        named = [(function, "function"), *((arg, f"args[{i}]") for i, arg in enumerate(args[:9]))]
        named += [(value, key) for key, value in kwargs.items()]
        try:
            call, after = (function, args, kwargs), shared.message if shared else None
            message = CallMessage.of_call(call, SEGMENT_CACHE, named, after)
        except NbparError as error:
            future.set_exception(error.with_traceback(None))
            return future
        number = next(self._numbers)
        generators = [*message.generators, *(shared.message.generators if shared else ())]
        self._repeats.note(generators, range(number, number + 1))
        name = shared.name if shared else _name(function)
        request = CallRequest(name, self._backlog.admit(message), shared)
        items = describe_items(args[0] if function is call_each else args) if shared else ""
        with self._lock:
            self._require_open()
            self.start()
            self._calls.waiting.append(Call(future, request, cell or self.cell_calls(), items))
        self._wake()
        return future

    def start(self) -> None:
        """Start a run, unless one is taking calls."""
        with self._lock:
            if self.driver is None:
                runner = self._runner
                arguments = [(runner.initializer, "initializer")]
                arguments += [(argument, "initargs") for argument in runner.initargs]
                task = Task(runner, vars(sys.modules["__main__"]), arguments)
                scheduler = CallScheduler(self._calls, self._calls_per_worker)
                lease = Lease(sockets=True)
                driver = WorkerDriver(task, scheduler, self.options, lease, background=True)
                driver.start_thread(self, "nbpar-calls", wakeable=True)

    def close(self, *, cancel: bool = False, abort: bool = False) -> None:
        """Take no more calls. ``cancel`` drops those that wait, ``abort`` also those that run."""
        with interrupts.deferred():
            with self._lock:
                self.closed = True
                waiting = list(self._calls.waiting) if cancel or abort else []
            for call in waiting:
                call.future.cancel()
            self._aborted = self._aborted or abort
            self._wake()

    def join(self) -> None:
        """Wait for the run to end. An interrupt stops the calls, so the next cell finds none."""
        if self._thread is None or self._thread is threading.current_thread():
            return
        try:
            self._thread.ended.wait()
        except KeyboardInterrupt:
            self.close(abort=True)
            raise
        while self._seeds:
            self._seeds.pop().advance()

    def _wake(self) -> None:
        if driver := self.driver:
            driver.wake()

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    # The methods of `ThreadWork` follow. An old run may still be ending while a new one starts.

    def on_start(self, driver: WorkerDriver, thread: RunThread) -> None:
        self.driver, self._thread = driver, thread
        self._seeds.append(driver.seeds)

    def serve(self, driver: WorkerDriver) -> None:
        scheduler = cast(CallScheduler, driver.scheduler)
        try:
            self._serve(driver, scheduler)
        except BaseException:
            with self._lock:
                self.driver = None
                scheduler.drop_calls()
            raise

    def _serve(self, driver: WorkerDriver, scheduler: CallScheduler) -> None:
        calls, last_busy = self._calls, time.monotonic()
        while True:
            if self._owner() is None and not self.closed:
                self.close(abort=not self.finishes)
            if self._aborted and (calls.running or calls.waiting):
                raise NbparError("The call was stopped, because its pool or executor was.")
            scheduler.dispatch()
            driver.step(_IDLE_POLL_SECONDS if scheduler.is_idle() else POLL_SECONDS)
            with self._lock:
                if calls.running or calls.waiting:
                    last_busy = time.monotonic()
                    continue
                unused = time.monotonic() - last_busy > self.options.idle_timeout
                # Workers that an initializer has set up are not given away.
                if self.closed or (unused and not self._runner.initializer):
                    self.driver = None
                    return

    def on_end(self, driver: WorkerDriver, error: BaseException | None) -> None:
        cast(CallScheduler, driver.scheduler).fail_dropped_calls(error)


_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """Finish the calls that a script submitted before it exits, as the standard executors do.

    A kernel's calls are stopped instead, because the user often restarts it to be rid of them.
    """
    for dispatcher in list(_dispatchers):
        dispatcher.close(abort=bool(background.CELL.viewers) or not dispatcher.finishes)
        dispatcher.join()
