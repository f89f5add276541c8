"""`multiprocessing.Pool` on the warm workers.

The stock class still chunks the inputs and gathers the results. Its three threads and shared
queues, which hang when a worker dies, are replaced by a `Service`.
"""

from __future__ import annotations

import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from multiprocessing import pool
from typing import Any

from ..errors import NbparError
from ..runtime import background
from ..runtime.pool import POOL
from ..runtime.service import Future, Service, Shared, call_each
from .context import get_context

_stock = vars(pool)
_Stock: Any = pool.Pool
_NAP = 0.002


class _Event(threading.Event):
    def wait(self, timeout: float | None = None) -> bool:
        return background.wait(super().wait, timeout)


def _deliver(cache: dict[int, Any], job: int, index: int, future: Future) -> None:
    if (result := cache.get(job)) is not None:
        stopped = NbparError("The pool was terminated first. Get results inside its `with` block.")
        error = stopped if future.cancelled() else future.exception()
        result._set(index, (False, error) if error else (True, future.result()))


class _Tasks:
    """Stands where the stock pool has the queue to its task thread."""

    def __init__(self, service: Service, cache: dict[int, Any]) -> None:
        self._service, self._cache = service, cache
        self.feeders: list[threading.Thread] = []

    def put(self, job: tuple[Iterable[Any], Callable[[int], None] | None]) -> None:
        if job[1] is None:
            self._submit(*job)
            return
        # An imap's input may be slow or endless.
        self.feeders = [thread for thread in self.feeders if thread.is_alive()]
        self.feeders.append(threading.Thread(target=self._submit, args=job, daemon=True))
        self.feeders[-1].start()

    def _submit(self, tasks: Iterable[Any], set_length: Callable[[int], None] | None) -> None:
        service, count = self._service, 0
        shared: Shared | None = None
        for job, index, function, args, kwargs in tasks:
            count += 1
            if count == 1 and not set_length and job in self._cache:
                self._cache[job]._event = _Event()
            try:
                if function in (_stock["mapstar"], _stock["starmapstar"]):
                    [(mapped, chunk)] = args
                    shared = shared or service.share(mapped)
                    star = function is _stock["starmapstar"]
                    future = service.submit(call_each, (chunk, star), {}, shared)
                else:
                    future = service.submit(function, args, kwargs)
            except NbparError as error:
                (future := Future()).set_exception(error)
            except RuntimeError:
                return  # The pool was terminated.
            future.add_done_callback(functools.partial(_deliver, self._cache, job, index))
            while set_length and service.backlog > 64 * service.options.worker_count:
                time.sleep(_NAP)
        if set_length:
            set_length(count)


def _until(condition: Callable[[], object]) -> None:
    while not condition():
        background.tick()
        time.sleep(_NAP)


class _Results:
    """An imap's results. Taking one gives the cell its chance to draw the dashboard."""

    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def __iter__(self) -> _Results:
        return self

    def next(self, timeout: float | None = None) -> Any:
        background.tick()
        return next(self._stock) if timeout is None else self._stock.next(timeout)

    __next__ = next


class _Member:
    """What other libraries read from `Pool._pool` to notice a worker that died."""

    def __init__(self, child: Any) -> None:
        self._child = child

    @property
    def pid(self) -> int:
        _until(lambda: self._child.pid or not self._child.running())
        return int(self._child.pid)

    def is_alive(self) -> bool:
        return bool(self._child.running())


class Pool(_Stock):  # type: ignore[misc]
    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError("Number of processes must be at least 1")
        if maxtasksperchild is not None and not (
            isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        ):
            raise ValueError("maxtasksperchild must be a positive int or None")
        options = POOL.options.with_(workers=processes or POOL.options.worker_count or 1)
        self._service = Service(options, initializer, tuple(initargs), maxtasksperchild)
        self._ctx = get_context()
        self._processes = options.worker_count
        self._cache: dict[int, Any] = {}
        self._taskqueue = _Tasks(self._service, self._cache)
        self._service.start()
        self._state = _stock["RUN"]
        # Also at exit: a pool's unfinished work is dropped, unlike an executor's.
        self._finalize = weakref.finalize(self, self._service.close, abort=True)

    def __del__(self) -> None:
        pass

    @property
    def _pool(self) -> list[Any]:
        run = self._service.run
        return (
            [_Member(seat.worker.child) for seat in run.seats] if run else [None] * self._processes
        )

    def imap(self, *args: Any, **kwargs: Any) -> _Results:
        return _Results(super().imap(*args, **kwargs))

    def imap_unordered(self, *args: Any, **kwargs: Any) -> _Results:
        return _Results(super().imap_unordered(*args, **kwargs))

    def close(self) -> None:
        if self._state == _stock["RUN"]:
            self._state = _stock["CLOSE"]
            feeders, service = self._taskqueue.feeders, self._service
            threading.Thread(target=_close_after, args=(feeders, service), daemon=True).start()

    def terminate(self) -> None:
        self._state = _stock["TERMINATE"]
        self._finalize()
        self._service.join()

    def join(self) -> None:
        if self._state == _stock["RUN"]:
            raise ValueError("Pool is still running")
        _until(lambda: self._service.closed)
        self._service.join()


def _close_after(feeders: list[threading.Thread], service: Service) -> None:
    for feeder in feeders:
        feeder.join()
    service.close()
