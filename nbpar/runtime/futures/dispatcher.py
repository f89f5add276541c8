"""Warm workers that take single calls as they come, for executors and pools."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.run.run import TICK, Run
from nbpar.runtime.run.scheduler import Scheduler
from nbpar.runtime.run.worker_handle import State
from nbpar.runtime.worker.call_runner import CallRunner, Request, SharedFunction, call_each
from nbpar.system import descriptors
from nbpar.transfer.reducers.rng import Repeats
from nbpar.transfer.standalone import Backlog, StandaloneMessage

from .calls import Batch, Call, Calls, Future, describe


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _wakeup() -> system.WakeupPipe:
    try:
        return system.WakeupPipe()
    except OSError as error:
        raise NbparError(
            f"The workers could not be set up: {error.strerror}.\n  {descriptors.census()}"
        ) from None


class Dispatcher:
    def __init__(
        self,
        owner: object,
        options: Options,
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
        most_calls: int | None = None,
        *,
        finishes: bool = True,
    ) -> None:
        """It closes when ``owner`` is gone or Python exits. ``finishes`` lets its calls end first."""
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        options.require_room(options.worker_count)
        self.options = options
        self._server = CallRunner(initializer, tuple(initargs))
        self._most_calls = most_calls
        self._calls = Calls()
        self._backlog = Backlog()
        self._repeats = Repeats()
        self._lock = threading.RLock()
        self._batch = Batch()
        self._numbers = itertools.count()
        self._aborted = False
        self.closed = False
        self.run: Run | None = None
        #: The thread of the latest run, and what it sets when it has given its workers back.
        self._driver: tuple[threading.Thread, background.Event] | None = None
        self.finishes = finishes
        wake = weakref.WeakMethod(self._wake)
        self._owner = weakref.ref(owner, lambda _: (method := wake()) and method())
        _services.add(self)

    def share(self, function: Any) -> SharedFunction:
        letter = StandaloneMessage.write(function, POOL.segment_cache, [(function, "function")])
        return SharedFunction(next(self._numbers), _name(function), letter)

    def batch(self) -> Batch | None:
        """The running cell's, if this is its thread."""
        if not background.note_cell():
            return None
        if not background.is_armed(self._batch.interrupt):
            self._batch = Batch()
            background.on_interrupt(self._batch.interrupt)
        return self._batch

    def submit(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shared: SharedFunction | None = None,
        batch: Batch | None = None,
    ) -> Future:
        """The call is pickled now. With ``shared``, that is the function's first argument."""
        future = Future()
        self._require_open()
        background.tick()
        try:
            named = [
                (function, "function"),
                *((arg, f"args[{at}]") for at, arg in enumerate(args[:9])),
            ]
            named += [(value, key) for key, value in kwargs.items()]
            letter = StandaloneMessage.write((function, args, kwargs), POOL.segment_cache, named)
        except NbparError as error:
            future.set_exception(error.with_traceback(None))
            return future
        number = next(self._numbers)
        brought = [*letter.generators, *(shared.letter.generators if shared else ())]
        self._repeats.note(brought, range(number, number + 1))
        name = shared.name if shared else _name(function)
        request = Request(name, self._backlog.admit(letter), shared)
        items = describe(args[0] if function is call_each else args) if shared else ""
        with self._lock:
            self._require_open()
            self.start()
            self._calls.waiting.append(Call(future, request, batch or self.batch(), items))
        self._wake()
        return future

    def _wake(self) -> None:
        if wakeup := (run := self.run) and run.wakeup:
            wakeup.ring()

    def _require_open(self) -> None:
        if self.closed:
            raise RuntimeError("cannot schedule new futures after shutdown")

    @property
    def backlog(self) -> int:
        return len(self._calls.waiting)

    def start(self) -> None:
        """Lease the workers, if that has not been done or they were lost."""
        with self._lock:
            if self.run is not None:
                return
            server = self._server
            arguments = [
                (server.initializer, "initializer"),
                *((arg, "initargs") for arg in server.initargs),
            ]
            task = Task(server, vars(sys.modules["__main__"]), arguments)
            run = Run(
                task,
                self.options.worker_count,
                self.options,
                ranked=False,
                name=self._calls.name,
                background=True,
            )
            run.sender.sockets = True
            ended = background.Event()
            thread = threading.Thread(
                target=self._drive, args=(run, ended), name="nbpar-service", daemon=True
            )
            try:
                run.__enter__()
                with interrupts.deferred():
                    run.wakeup = _wakeup()
                    thread.start()
                    self.run, self._driver = run, (thread, ended)
            except BaseException:
                if self.run is None:
                    try:
                        run.abandon()
                    finally:  # A second interrupt can cut the first try off.
                        run.abandon()
                raise

    def _drive(self, run: Run, ended: background.Event) -> None:
        failure: BaseException | None = None
        lost: list[Future] = []
        try:
            self._serve(run)
        except BaseException as error:
            failure = error
            with self._lock:
                self.run, lost = None, self._calls.take_all()
        try:
            with contextlib.suppress(NbparError):
                run.__exit__(None, failure, None)
        finally:
            run.wakeup = None
            for future in lost:
                future.settle(failure)
            ended.set()

    def _serve(self, run: Run) -> None:
        scheduler, calls = Scheduler(run, self._calls, collect=True), self._calls
        last_busy = time.monotonic()
        while True:
            self._stop_unwanted(run)
            for seat in run.having(State.IDLE) if self._most_calls else ():
                if self._most_calls and seat.chunks_done >= self._most_calls:
                    run.dismiss(seat)
            quiet = not calls.running and len(run.having(State.IDLE)) == run.size
            for index, outcome in scheduler.step(0.5 if quiet else TICK).items():
                calls.running.pop(index).future.settle(outcome)
                del outcome
            run.held = 0  # The futures have the results.
            with self._lock:
                if calls.running or calls.waiting:
                    last_busy = time.monotonic()
                # Workers that an initializer set up are not given away.
                elif self.closed or (
                    not self._server.initializer
                    and time.monotonic() - last_busy > self.options.idle_timeout
                ):
                    self.run = None
                    return

    def _stop_unwanted(self, run: Run) -> None:
        if self._owner() is None and not self.closed:
            self.close(abort=not self.finishes)
        running = self._calls.running
        if self._aborted and (running or self._calls.waiting):
            raise NbparError("The call was stopped, because its pool or executor was.")
        for seat in run.having(State.BUSY):
            if seat.chunk and running[index := seat.chunk.start].interrupted:
                run.dismiss(seat)
                stopped = NbparError("The call was stopped, because its cell was interrupted.")
                running.pop(index).future.settle(stopped)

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
        """An interrupt stops the calls, or the next cell would find them still running."""
        if self._driver is None or self._driver[0] is threading.current_thread():
            return
        try:
            self._driver[1].wait()
        except KeyboardInterrupt:
            self.close(abort=True)
            raise


_services: weakref.WeakSet[Dispatcher] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """As the standard executors do, finish what a script submitted before it exits.

    A kernel exits when the user restarts it, often to be rid of that very work.
    """
    for service in list(_services):
        service.close(abort=bool(background.state.viewers) or not service.finishes)
        service.join()
