"""`multiprocessing.Pool` on the warm workers.

The stock class still chunks the inputs and gathers the results. Its three threads and shared
queues, which hang when a worker dies, are replaced by a `Dispatcher`.
"""

from __future__ import annotations

import functools
import inspect
import threading
import time
from collections.abc import Callable, Iterable
from multiprocessing import pool
from types import ModuleType
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.options import DEFAULTS
from nbpar.runtime.futures.calls import INTERRUPTED, CellCalls, Future
from nbpar.runtime.futures.dispatcher import Dispatcher
from nbpar.runtime.worker.call_runner import SharedFunction, call_each, call_one

from .context import get_context

_stock = vars(pool)
_Untyped: Any = object
_NAP = 0.002

#: What the stock class queues: job, index, function, arguments and keywords.
_Task = tuple[int, int, Any, Any, dict[str, Any]]


def _stopped(cell: CellCalls | None) -> NbparError:
    if cell and cell.interrupted:
        return NbparError(INTERRUPTED)
    return NbparError("The pool was terminated first. Get results inside its `with` block.")


def _deliver(
    cache: dict[int, Any], job: int, index: int, cell: CellCalls | None, future: Future
) -> None:
    if (result := cache.get(job)) is None:
        return
    error = _stopped(cell) if future.cancelled() else future.exception()
    try:
        if isinstance(error, StopIteration) and hasattr(result, "__next__"):
            # An imap's reader would take it for the end of the results.
            error, cause = RuntimeError("The function raised StopIteration."), error
            error.__cause__ = cause
        result._set(index, (True, future.result()) if error is None else (False, error))
    except Exception as failure:  # in the user's callback, and `get` would wait for ever
        result._success, result._value = False, failure
        result._event.set()
        cache.pop(job, None)


class _Tasks:
    """Stands where the stock pool has the queue to its task thread."""

    def __init__(self, dispatcher: Dispatcher, cache: dict[int, Any], stock: ModuleType) -> None:
        self._dispatcher, self._cache, self._stock = dispatcher, cache, stock
        self.feeders: list[threading.Thread] = []

    def put(self, job: tuple[Iterable[_Task], Callable[[int], None] | None]) -> None:
        tasks, set_length = job
        cell = self._dispatcher.cell_calls()
        if set_length is None:
            self._submit_all(tasks, cell)
            return
        result: Any = getattr(set_length, "__self__", None)
        result._cond = background.TickingCondition(threading.Lock())
        # An imap's input may be slow or endless.
        feeder = threading.Thread(
            target=self._feed, args=(tasks, result, cell), name="nbpar-feeder", daemon=True
        )
        with interrupts.deferred():
            feeder.start()
            self.feeders = [*(thread for thread in self.feeders if thread.is_alive()), feeder]

    def _submit_all(self, tasks: Iterable[_Task], cell: CellCalls | None) -> None:
        shared: list[SharedFunction] = []
        for count, task in enumerate(tasks):
            if count == 0 and task[0] in self._cache:
                self._cache[task[0]]._event = background.TickingEvent()
            self._submit(task, shared, cell, lazy=False)

    def _feed(self, tasks: Iterable[_Task], result: Any, cell: CellCalls | None) -> None:
        dispatcher, count = self._dispatcher, 0
        shared: list[SharedFunction] = []
        try:
            for task in tasks:
                if dispatcher.closed or (cell and cell.interrupted):
                    raise _stopped(cell)
                self._submit(task, shared, cell, lazy=True)
                count += 1
                while (
                    dispatcher.backlog > 64 * dispatcher.options.worker_count
                    and not dispatcher.closed
                ):
                    time.sleep(_NAP)
        except BaseException as error:  # Nothing else would tell the reader.
            result._set(count, (False, error))
            count += 1
        result._set_length(count)

    def _submit(
        self, task: _Task, shared: list[SharedFunction], cell: CellCalls | None, *, lazy: bool
    ) -> None:
        """``shared`` holds the job's function once it has been pickled."""
        (job, index, function, args, kwargs), stock = task, self._stock
        dispatcher, future, mapped = self._dispatcher, Future(), None
        if function is stock.mapstar or function is stock.starmapstar:
            [(mapped, chunk)] = args
            function, args = call_each, (chunk, function is stock.starmapstar)
        elif lazy and function is not stock._helper_reraises_exception:
            function, mapped = call_one, function
        try:
            if function is stock._helper_reraises_exception:
                future.set_exception(*args)  # what the input raised
            else:
                if mapped is not None and not shared:
                    shared.append(dispatcher.share(mapped))
                future = dispatcher.submit(function, args, kwargs, next(iter(shared), None), cell)
        except NbparError as error:
            future.set_exception(error)
        except RuntimeError:
            if not dispatcher.closed:
                raise
            future.cancel()
        future.add_done_callback(functools.partial(_deliver, self._cache, job, index, cell))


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


class _Served(_Untyped):  # type: ignore[misc]
    """Comes before the stock class, which is `multiprocessing`'s or `multiprocess`'s."""

    _module: ModuleType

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
        options = DEFAULTS.options.with_(workers=processes or DEFAULTS.options.worker_count or 1)
        self._dispatcher = Dispatcher(
            self, options, initializer, tuple(initargs), maxtasksperchild, finishes=False
        )
        self._ctx = get_context()
        self._processes = options.worker_count
        self._cache: dict[int, Any] = {}
        self._taskqueue = _Tasks(self._dispatcher, self._cache, self._module)
        self._dispatcher.start()
        self._state = _stock["RUN"]

    _start = __init__

    def __del__(self) -> None:
        pass

    @property
    def _pool(self) -> list[Any]:
        if (driver := self._dispatcher.driver) is None:
            return [None] * self._processes
        return [_Member(handle.worker.child) for handle in driver.run.workers.handles]

    def imap(self, *args: Any, **kwargs: Any) -> _Results:
        return _Results(super().imap(*args, **kwargs))

    def imap_unordered(self, *args: Any, **kwargs: Any) -> _Results:
        return _Results(super().imap_unordered(*args, **kwargs))

    def close(self) -> None:
        if self._state == _stock["RUN"]:
            self._state = _stock["CLOSE"]
            feeders, dispatcher = self._taskqueue.feeders, self._dispatcher
            threading.Thread(target=_close_after, args=(feeders, dispatcher), daemon=True).start()

    def terminate(self) -> None:
        self._state = _stock["TERMINATE"]
        self._dispatcher.close(abort=True)
        self._dispatcher.join()

    def join(self) -> None:
        if self._state == _stock["RUN"]:
            raise ValueError("Pool is still running")
        _until(lambda: self._dispatcher.closed)
        self._dispatcher.join()


def _close_after(feeders: list[threading.Thread], dispatcher: Dispatcher) -> None:
    for feeder in feeders:
        feeder.join()
    dispatcher.close()


@functools.cache
def _served(stock: ModuleType) -> type:
    return type("Pool", (_Served, stock.Pool), {"_module": stock, "__module__": __name__})


Pool = _served(pool)


def take_over(instance: Any, stock: ModuleType) -> bool:
    """Make a stock pool that has not been set up yet into nbpar's.

    A subclass that changes how the stock class starts or feeds its workers is left as it is.
    """
    kind, served = type(instance), _served(stock)
    inner = {name for name in vars(stock.Pool) if name[0] == "_" != name[1]} | {"Process"}
    if any(inspect.getattr_static(kind, name) is not vars(stock.Pool)[name] for name in inner):
        return False
    if kind is not stock.Pool:
        served = type(kind.__name__, (kind, served), {"__module__": kind.__module__})
    instance.__class__ = served
    return True
