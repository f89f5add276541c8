"""Warm workers that take single calls as they come, for executors and pools."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import system
from ..errors import NbparError
from ..transfer import Origin
from ..transfer.generators import Repeats
from ..transfer.letters import Backlog, Letter, households
from . import background, failures
from .feed import Chunk, Feed
from .hooks import Resident
from .options import Options
from .pool import POOL
from .run import TICK, Run
from .scheduler import Scheduler
from .seat import State
from .tasks import Task


class Future(concurrent.futures.Future[Any]):
    def _await(self, timeout: float | None) -> None:
        with contextlib.suppress(concurrent.futures.CancelledError):
            background.wait(self._is_done_within, timeout)

    def _is_done_within(self, seconds: float) -> bool:
        with contextlib.suppress(concurrent.futures.TimeoutError):
            super().exception(seconds)
        return self.done()

    def result(self, timeout: float | None = None) -> Any:
        try:
            with failures.hidden_frames():
                self._await(timeout)
                return super().result(0)
        finally:
            del self  # The exception's traceback would hold the future, which holds the exception.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._await(timeout)
        return super().exception(0)


class Shared(NamedTuple):
    """A function that many calls use. Each worker opens it once."""

    number: int
    name: str
    letter: Letter


def call_each(function: Any, chunk: Sequence[Any], star: bool) -> list[Any]:
    return [function(*item) if star else function(item) for item in chunk]


def _name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@dataclass
class _Server(Resident):
    """The task's function."""

    initializer: Callable[..., object] | None
    initargs: tuple[Any, ...]
    opened: dict[int, Any] = field(default_factory=dict)

    def settle(self) -> None:
        households[-1].remember()
        if self.initializer:
            try:
                self.initializer(*self.initargs)
            except BaseException as error:
                raise NbparError(
                    f"The initializer raised {type(error).__name__}: {error}"
                ) from error

    def __call__(self, item: tuple[str, Letter, Shared | None]) -> tuple[Any]:
        _, letter, shared = item
        try:
            function, args, kwargs = letter.open()
            if shared:
                if shared.number not in self.opened:
                    self.opened = {shared.number: shared.letter.open()}
                args = self.opened[shared.number], *args
        except Exception as error:
            raise failures.undeliverable(
                "The call could not be rebuilt in the worker", error
            ) from error
        return (function(*args, **kwargs),)  # wrapped, to tell it from an exception that was raised


class _Calls(Feed):
    def __init__(self) -> None:
        super().__init__([iter(())])
        self.waiting: deque[tuple[Future, Any]] = deque()
        self.running: dict[int, tuple[Future, Any]] = {}

    def take(self, most: int, origin: Origin) -> Chunk | None:
        with contextlib.suppress(IndexError):
            while True:
                future, item = call = self.waiting.popleft()
                if future.set_running_or_notify_cancel():
                    self.running[self.drawn] = call
                    self.drawn += 1
                    return Chunk(self.drawn - 1, [item])
        return None

    def name(self, index: int, item: Any) -> str:
        return f"call {index} ({item[0]})"


class Service:
    def __init__(
        self,
        options: Options,
        initializer: Callable[..., object] | None,
        initargs: Sequence[Any],
        most_calls: int | None = None,
    ) -> None:
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        options.require_room(options.worker_count)
        self.options = options
        self._server = _Server(initializer, tuple(initargs))
        self._most_calls = most_calls
        self._calls = _Calls()
        self._backlog = Backlog()
        self._repeats = Repeats()
        self._lock = threading.RLock()
        self._bell = system.Bell()
        self._numbers = iter(range(sys.maxsize))
        self._aborted = False
        self.closed = False
        self.run: Run | None = None
        self._thread: threading.Thread | None = None
        _services.add(self)

    def share(self, function: Any) -> Shared:
        letter = Letter.write(function, POOL.stash, [(function, "function")])
        return Shared(next(self._numbers), _name(function), letter)

    def submit(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        shared: Shared | None = None,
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
            letter = Letter.write((function, args, kwargs), POOL.stash, named)
        except NbparError as error:
            future.set_exception(error.with_traceback(None))
            return future
        number = next(self._numbers)
        brought = [*letter.generators, *(shared.letter.generators if shared else ())]
        self._repeats.note(brought, range(number, number + 1))
        letter = self._backlog.admit(letter)
        name = shared.name if shared else _name(function)
        with self._lock:
            self._require_open()
            self.start()
            self._calls.waiting.append((future, (name, letter, shared)))
        self._bell.ring()
        return future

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
            run.bell, run.origin.sockets = self._bell, True
            run.__enter__()
            self.run = run
            self._thread = threading.Thread(
                target=self._drive, args=(run,), name="nbpar-service", daemon=True
            )
            self._thread.start()

    def _drive(self, run: Run) -> None:
        failure: BaseException | None = None
        try:
            self._serve(run)
        except BaseException as error:
            failure = error
        lost: list[Future] = []
        if failure:
            with self._lock:
                self.run = None
                lost = [future for future, _ in self._calls.running.values()]
                self._calls.running.clear()
                while self._calls.take(1, run.origin):
                    lost.append(self._calls.running.popitem()[1][0])
        with contextlib.suppress(NbparError):
            run.__exit__(None, failure, None)
        for future in lost:
            future.set_exception(failure)

    def _serve(self, run: Run) -> None:
        scheduler, calls = Scheduler(run, self._calls, collect=True), self._calls
        last_busy = time.monotonic()
        while True:
            if self._aborted and calls.running:
                raise NbparError("The call was stopped, because its pool or executor was.")
            for seat in run.having(State.IDLE) if self._most_calls else ():
                if self._most_calls and seat.chunks_done >= self._most_calls:
                    run.dismiss(seat)
            quiet = not calls.running and len(run.having(State.IDLE)) == run.size
            for index, outcome in scheduler.step(0.5 if quiet else TICK).items():
                _settle(calls.running.pop(index)[0], outcome)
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

    def close(self, *, cancel: bool = False, abort: bool = False) -> None:
        """Take no more calls. ``cancel`` drops those that wait, ``abort`` also those that run."""
        with self._lock:
            self.closed, self._aborted = True, self._aborted or abort
            waiting = list(self._calls.waiting) if cancel or abort else []
        for future, _ in waiting:
            future.cancel()
        self._bell.ring()

    def join(self) -> None:
        """An interrupt stops the calls, or the next cell would find them still running."""
        thread = self._thread
        if thread is None or thread is threading.current_thread():
            return

        def ended(seconds: float) -> bool:
            thread.join(seconds)
            return not thread.is_alive()

        try:
            background.wait(ended, None)
        except KeyboardInterrupt:
            self.close(abort=True)
            raise


def _settle(future: Future, outcome: Any) -> None:
    if isinstance(outcome, BaseException):
        future.set_exception(outcome)
    else:
        future.set_result(outcome[0])


_services: weakref.WeakSet[Service] = weakref.WeakSet()


@atexit.register
def _finish() -> None:
    """As the standard executors do, finish what was submitted before the interpreter exits."""
    for service in list(_services):
        service.close()
        service.join()
