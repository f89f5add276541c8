"""This module runs a `multiprocessing.Pool` on the warm workers.

The standard class still chunks the inputs and gathers the results. Its three threads and shared
queues, which hang when a worker dies, are replaced by a `Dispatcher`.
"""

import functools
import inspect
import multiprocessing
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import pool
from types import ModuleType
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common import background, interrupts
from nbpar.runtime.common.options import DEFAULTS
from nbpar.runtime.futures.calls import INTERRUPTED, CellCalls, Future
from nbpar.runtime.futures.dispatcher import Dispatcher
from nbpar.runtime.worker.call_runner import SharedFunction, call_each, call_one
from .pool_processes import SHORT_POLL_SECONDS, PoolDispatcher, PoolProcesses, wait_until

_Untyped: Any = object
#: A subclass may override these private names and still be nbpar's pool. The first only chooses
#: how objects travel, and nbpar's pool uses the others as the standard one does.
_STILL_USED = {
    "_setup_queues",
    "_check_running",
    "_get_tasks",
    "_guarded_task_generation",
    "_map_async",
    "_wrap_exception",
}

#: The standard class queues tuples of a job, an index, a function, its arguments and its keywords.
_Task = tuple[int, int, Any, Any, dict[str, Any]]


def _stop_error(cell: CellCalls | None) -> NbparError:
    if cell and cell.interrupted:
        return NbparError(INTERRUPTED)
    return NbparError("The pool was terminated first. Get results inside its `with` block.")


def _deliver(
    cache: dict[int, Any], job: int, index: int, cell: CellCalls | None, future: Future
) -> None:
    if (result := cache.get(job)) is None:
        return
    error = _stop_error(cell) if future.cancelled() else future.exception()
    try:
        if isinstance(error, StopIteration) and hasattr(result, "__next__"):
            # An imap's reader would take it for the end of the results.
            error, cause = RuntimeError("The function raised StopIteration."), error
            error.__cause__ = cause
        result._set(index, (True, future.result()) if error is None else (False, error))
    except Exception as failure:  # The user's callback failed, and `get` would wait for ever.
        result._success, result._value = False, failure
        result._event.set()
        cache.pop(job, None)


class _TaskQueue:
    """This replaces the standard pool's queue of tasks, and submits each task as a call."""

    def __init__(self, dispatcher: Dispatcher, cache: dict[int, Any], module: ModuleType) -> None:
        self._dispatcher, self._cache, self._module = dispatcher, cache, module
        self._feeders: list[threading.Thread] = []

    def put(self, job: tuple[Iterable[_Task], Callable[[int], None] | None]) -> None:
        tasks, set_length = job
        cell = self._dispatcher.cell_calls()
        if set_length is None:
            self._submit_all(tasks, cell)
            return
        result: Any = getattr(set_length, "__self__", None)
        result._cond = background.TickingCondition(threading.Lock())
        # This is an imap, whose input may be slow or endless, so a thread reads it.
        feeder = threading.Thread(
            target=self._feed, args=(tasks, result, cell), name="nbpar-feeder", daemon=True
        )
        with interrupts.deferred():
            feeder.start()
            self._feeders = [*(thread for thread in self._feeders if thread.is_alive()), feeder]

    def qsize(self) -> int:
        return self._dispatcher.backlog

    def empty(self) -> bool:
        return not self.qsize()

    def close(self) -> None:
        for feeder in self._feeders:
            feeder.join()
        self._dispatcher.close()

    def _submit_all(self, tasks: Iterable[_Task], cell: CellCalls | None) -> None:
        shared: list[SharedFunction] = []
        for count, task in enumerate(tasks):
            if count == 0 and task[0] in self._cache:
                self._cache[task[0]]._event = background.TickingEvent()
            self._submit(task, shared, cell, lazy=False)

    def _feed(self, tasks: Iterable[_Task], result: Any, cell: CellCalls | None) -> None:
        dispatcher, count = self._dispatcher, 0
        most_waiting = 64 * dispatcher.options.worker_count
        shared: list[SharedFunction] = []
        try:
            for task in tasks:
                if dispatcher.closed or (cell and cell.interrupted):
                    raise _stop_error(cell)
                self._submit(task, shared, cell, lazy=True)
                count += 1
                while dispatcher.backlog > most_waiting and not dispatcher.closed:
                    time.sleep(SHORT_POLL_SECONDS)
        except BaseException as error:  # Nothing else would tell the reader.
            result._set(count, (False, error))
            count += 1
        result._set_length(count)

    def _submit(
        self, task: _Task, shared: list[SharedFunction], cell: CellCalls | None, *, lazy: bool
    ) -> None:
        """Submit one task. ``shared`` holds the job's function once that has been pickled."""
        (job, index, function, args, kwargs), module = task, self._module
        dispatcher, future, mapped = self._dispatcher, Future(), None
        if function is module.mapstar or function is module.starmapstar:
            [(mapped, chunk)] = args
            function, args = call_each, (chunk, function is module.starmapstar)
        elif lazy and function is not module._helper_reraises_exception:
            function, mapped = call_one, function
        try:
            if function is module._helper_reraises_exception:
                future.set_exception(*args)  # Reading the input raised this.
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


class _ImapResults(Iterator[Any]):
    """This holds an imap's results. Taking one gives the cell its chance to draw the dashboard."""

    def __init__(self, results: Any) -> None:
        self._results = results

    def next(self, timeout: float | None = None) -> Any:
        background.tick()
        return next(self._results) if timeout is None else self._results.next(timeout)

    __next__ = next

    def __getattr__(self, name: str) -> Any:
        """Give access to the standard iterator's counters, which progress bars read."""
        return getattr(object.__getattribute__(self, "_results"), name)


def _terminate(reference: Callable[[], Dispatcher | None]) -> None:
    if dispatcher := reference():
        dispatcher.close(abort=True)
        dispatcher.join()


class _PoolMixin(_Untyped):  # type: ignore[misc]
    """This overrides the `Pool` of `_module`: `multiprocessing.pool` or `multiprocess.pool`."""

    _module: ModuleType
    #: `convert` has made this one already, to see what kind of process the pool wants.
    _first_process: Any = None

    def __init__(
        self,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        if processes is not None and processes < 1:
            raise ValueError("Number of processes must be at least 1")
        is_count = isinstance(maxtasksperchild, int) and maxtasksperchild > 0
        if maxtasksperchild is not None and not is_count:
            raise ValueError("maxtasksperchild must be a positive int or None")
        options = DEFAULTS.options.with_(workers=processes or DEFAULTS.options.worker_count or 1)
        self._dispatcher = PoolDispatcher(
            self, options, initializer, tuple(initargs), maxtasksperchild, finishes=False
        )
        self._ctx = context or multiprocessing.get_context()
        self._processes, self._maxtasksperchild = options.worker_count, maxtasksperchild
        self._initializer, self._initargs = initializer, initargs
        self._cache: dict[int, Any] = {}
        self._taskqueue = _TaskQueue(self._dispatcher, self._cache, self._module)
        if type(self)._setup_queues is not self._module.Pool._setup_queues:
            self._setup_queues()  # Its queues carry nothing, but the subclass may refer to them.
        make = functools.partial(
            _new_process, type(self), self._ctx, self._module, weakref.ref(self)
        )
        package = sys.modules[str(self._module.__package__)]
        self._process_objects = PoolProcesses(make, self._first_process or make(), package.process)
        self._dispatcher.use(self._process_objects)
        # At exit, `multiprocessing` waits for the active children after it has run this.
        stop = functools.partial(_terminate, weakref.ref(self._dispatcher))
        at_exit = self._module.util.Finalize(None, stop, exitpriority=15)
        weakref.finalize(self._dispatcher, at_exit.cancel).atexit = False
        self._dispatcher.start()
        self._state = pool.RUN

    _start = __init__  # `patching` calls this, since a subclass may have its own `__init__`.

    def __del__(self) -> None:
        """Do nothing, since the dispatcher closes by itself when the pool is gone."""

    @property
    def _pool(self) -> list[Any]:
        return list(self._process_objects.current.values())

    def imap(self, *args: Any, **kwargs: Any) -> _ImapResults:
        return _ImapResults(super().imap(*args, **kwargs))

    def imap_unordered(self, *args: Any, **kwargs: Any) -> _ImapResults:
        return _ImapResults(super().imap_unordered(*args, **kwargs))

    def close(self) -> None:
        if self._state == pool.RUN:
            self._state = pool.CLOSE
            threading.Thread(target=self._taskqueue.close, daemon=True).start()

    def terminate(self) -> None:
        self._state = pool.TERMINATE
        _terminate(lambda: self._dispatcher)

    def join(self) -> None:
        if self._state == pool.RUN:
            raise ValueError("Pool is still running")
        wait_until(lambda: self._dispatcher.closed)
        self._dispatcher.join()


@functools.cache
def _pool_class(module: ModuleType) -> type:
    return type("Pool", (_PoolMixin, module.Pool), {"_module": module, "__module__": __name__})


Pool = _pool_class(pool)


def _new_process(kind: Any, context: Any, module: ModuleType, owner: Any) -> Any:
    """Return the `Process` that a standard pool of this class would make for a worker."""
    make = kind.Process if (instance := owner()) is None else instance.Process
    if instance is None and inspect.isfunction(inspect.getattr_static(kind, "Process")):
        make = module.Pool.Process  # The method needs the pool, which is gone.
    process = make(context, target=module.worker, args=())
    process.name = process.name.replace("Process", "PoolWorker")
    process.daemon = True
    return process


def convert(
    instance: Any, module: ModuleType, context: Any, is_ours: Callable[[type], bool]
) -> bool:
    """Make a standard pool that is not yet set up into nbpar's, and return whether that was done.

    A pool stays as it is if it runs its workers in its own way, or unless ``is_ours`` says that
    nbpar would start its class of processes.
    """
    kind, converted = type(instance), _pool_class(module)
    internals = {name for name in vars(module.Pool) if name[0] == "_" != name[1]} - _STILL_USED
    if any(inspect.getattr_static(kind, name) is not vars(module.Pool)[name] for name in internals):
        return False
    if not is_ours(context.Process):
        return False
    first = _new_process(kind, context, module, weakref.ref(instance))
    if not is_ours(type(first)) or first._target is not module.worker:
        return False
    if kind is not module.Pool:
        converted = type(kind.__name__, (kind, converted), {"__module__": kind.__module__})
    instance.__class__, instance._first_process = converted, first
    return True
