"""These are the public functions. Their docstrings are the user's help."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeVar, cast, overload

from . import arguments, cluster
from .applying import Apply
from .arguments import namespace, require_callable
from .ddp.group import TorchGroup
from .runtime.common.options import DEFAULTS, switch
from .runtime.common.tasks import SpawnedFunction, Task
from .runtime.common.user_frames import hidden_frames
from .runtime.debugging.failed_items import LAST_FAILURES
from .runtime.handles import PerWorker
from .runtime.held import pins
from .runtime.jobs.job import Job, cancel_all, perform
from .runtime.monitor.monitor import MONITOR
from .runtime.pool.local import POOL
from .runtime.report.report import Report, of_last_run
from .runtime.run import work
from .runtime.run.stream_feed import StreamFeed
from .runtime.sync.setups import SETUPS
from .watch.stats import Stats

if TYPE_CHECKING:
    from multiprocessing.context import SpawnContext
else:  # `typing.get_type_hints` needs the name, and importing multiprocessing is slow.
    SpawnContext = Any

T = TypeVar("T")


class _Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@overload
def map(
    fn: Callable[..., Any],
    *iterables: Iterable[Any] | _Dataset,
    background: Literal[True],
    **options: Any,
) -> Job[Any]: ...
@overload
def map(
    fn: Callable[..., T], *iterables: Iterable[Any] | _Dataset, to: None = None, **options: Any
) -> list[T]: ...
@overload
def map(
    fn: Callable[..., T],
    *iterables: Iterable[Any] | _Dataset,
    to: str | os.PathLike[str],
    **options: Any,
) -> Sequence[T]: ...
def map(
    fn: Callable[..., T],
    *iterables: Iterable[Any] | _Dataset,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    to: str | os.PathLike[str] | None = None,
    if_changed: Literal["raise", "resume", "restart"] = "raise",
    workers: int | None = None,
    errors: Literal["raise", "collect"] = "raise",
    retries: int = 0,
    timeout: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    max_procs: int | None = None,
    quiet: bool | None = None,
    on: Any = None,
    profile: bool = False,
    background: bool = False,
    **unknown: NoReturn,
) -> Any:
    """Call ``fn`` on every item in worker processes, and return the results in order.

    Several iterables give several arguments, as with the built-in ``map``. For a map-style
    dataset, an array or a tensor, ``dataset[i]`` itself runs in the workers.

    Args:
        fn: The function, which may be an ``async def``.
        kwargs: Keywords for every call of ``fn``.
        batch_size: ``fn`` gets this many items at once, as a list or as a slice of an array or a
            frame, and returns one result for each.
        to: A folder. The results are written there, and come back as a lazy sequence in place of
            a list. The same call again computes only what is missing. See also `load`.
        if_changed: What to do when the folder's results came from another function, other values
            or other items: "raise", "resume" (keep them) or "restart" (discard them).
        workers: How many processes. By default or with -1, that is the CPUs granted, or fewer if
            memory runs short. With 0, everything runs in this process.
        errors: "collect" puts a failed item's exception in its place, and goes on.
        retries: How many more tries an item gets after it raises, crashes or times out.
        timeout: The seconds that each item may take.
        seed: Makes random draws repeat, whatever the number of workers.
        threads: The threads that BLAS and torch may use in each worker.
        max_memory: The most that the run may use, such as "2GB". By default, that is nearly all
            that is free.
        max_procs: The most processes that may be alive at once, with the workers' own children.
        quiet: Hides the progress and the hints.
        on: A Dask client or a scheduler's address, to run on that cluster, or "local".
        profile: Times your own functions in the workers, for `report`.
        background: Returns a `Job` at once, so that you can go on working.
    """
    with hidden_frames():
        given = dict(locals())
        call = arguments.map_call(map, given)
        return perform(functools.partial(arguments.map_work, call, given), call.options)


def imap(
    fn: Callable[..., T],
    *iterables: Iterable[Any] | _Dataset,
    ordered: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    batch_size: int | None = None,
    workers: int | None = None,
    errors: Literal["raise", "collect"] = "raise",
    retries: int = 0,
    timeout: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    max_procs: int | None = None,
    quiet: bool | None = None,
    on: Any = None,
    profile: bool = False,
    **unknown: NoReturn,
) -> Generator[T, None, None]:
    """Do as `map` does, but yield the results in order as they come, reading only a little ahead.

    With ``ordered=False``, each result is yielded as it finishes, whatever its place.

    Work starts, and the notebook's variables are read, when the first result is asked for.
    Closing or dropping the iterator stops the work.
    """
    with hidden_frames():
        call = arguments.map_call(imap, locals(), StreamFeed)
        return work.iterate_items(call, ordered=switch("ordered", ordered))


def apply(
    data: Any,
    fn: Callable[..., Any],
    axis: int | str | None = None,
    args: tuple[Any, ...] | list[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    to: str | os.PathLike[str] | None = None,
    if_changed: Literal["raise", "resume", "restart"] = "raise",
    workers: int | None = None,
    errors: Literal["raise", "collect"] = "raise",
    retries: int = 0,
    timeout: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    max_procs: int | None = None,
    quiet: bool | None = None,
    on: Any = None,
    profile: bool = False,
    background: bool = False,
    **unknown: Any,
) -> Any:
    """Return ``data.apply(fn)`` for a DataFrame, Series or GroupBy, computed in worker processes.

    For polars, that is `map_rows`, `map_elements` or `map_groups`.

    The library's own ``result_type``, ``raw``, ``include_groups``, ``return_dtype``,
    ``skip_nulls`` and ``inference_size`` are passed on. The other keywords are those of `map`.

    Args:
        axis: For a pandas DataFrame, 0 (the default) gives ``fn`` each column, and 1 each row.
        args: Further arguments for ``fn``.
        kwargs: Keywords for ``fn``.
    """
    with hidden_frames():
        call = Apply(apply, dict(locals()))
        return perform(call.prepare, call.options)


@overload
def spawn(
    fn: Callable[..., T],
    args: tuple[Any, ...] | list[Any] = (),
    *,
    background: Literal[True],
    **options: Any,
) -> Job[list[T]]: ...
@overload
def spawn(
    fn: Callable[..., T], args: tuple[Any, ...] | list[Any] = (), **options: Any
) -> list[T]: ...
def spawn(
    fn: Callable[..., T],
    args: tuple[Any, ...] | list[Any] = (),
    *,
    workers: int | None = None,
    ddp: bool = False,
    timeout: float | None = None,
    seed: int | None = None,
    threads: int | None = None,
    max_memory: int | str | None = None,
    max_procs: int | None = None,
    quiet: bool | None = None,
    on: Any = None,
    profile: bool = False,
    background: bool = False,
    **unknown: NoReturn,
) -> Any:
    """Call ``fn(rank, *args)`` on every worker at once, and return the results by rank.

    With ``ddp``, the ranks are a `torch.distributed` group. The other keywords are those of `map`.
    """
    with hidden_frames():
        require_callable(fn, "nbpar.spawn(train, args=(model,))")
        given = dict(locals())
        named = [*arguments.named_args(args), (fn, "function")]
        options, lease = arguments.options_and_lease(given)
        arguments.hint_at_shared_names(spawn, given, fn, 1 + len(args), options)
        task = Task(
            SpawnedFunction(fn, tuple(args)), namespace(), named, [TorchGroup()] if ddp else []
        )
        ranks = work.on_every_rank(task, options, lease, LAST_FAILURES.note_failed_rank)
        return perform(lambda _: ranks, options)


def per_worker(factory: Callable[[], T]) -> T:
    """Return a stand-in for a handle that cannot be sent: a database, an HDF5 file, a lock.

    ``factory()`` runs once in each process that uses the stand-in, on first use. The stand-in passes
    on attributes, indexing, iteration, calls and ``with``.

    A worker keeps its handle for later cells, while the factory and all that it reads are unchanged.
    Handles are flushed after each run but not closed, so open a file that needs closing in a
    ``with`` block instead.
    """
    require_callable(factory, "nbpar.per_worker(lambda: sqlite3.connect(path))")
    return cast(T, PerWorker(factory))


def pin(obj: T) -> T:
    """Return a copy of ``obj`` that each worker receives once, and keeps for later calls and cells.

        model = nbpar.pin(model)

    Use it for a model, a vocabulary or a compiled function. The copy is fixed as it is now, so pin it
    again after a change. The workers free it when the notebook drops it.
    """
    with hidden_frames():
        return cast(T, pins.pin(obj, namespace()))


@overload
def setup(fn: Callable[[], T]) -> Callable[[], T]: ...
@overload
def setup(*, clear: Literal[True]) -> None: ...
def setup(fn: Any = None, *, clear: bool = False) -> Any:
    """Call ``fn()`` now, and in each worker before its first work, also in those started later.

    Use it for what a worker cannot be sent, such as a library's setting that is kept in C. A
    function with the same name replaces the earlier one. It returns ``fn``, and so works as a
    decorator. ``clear=True`` removes every set-up.
    """
    with hidden_frames():
        if fn is not None or not clear:
            require_callable(fn, "nbpar.setup(prepare), with no parentheses after its name")
        if clear and SETUPS.entries:
            SETUPS.clear()
            POOL.replace_workers()
        if fn is not None and SETUPS.add_function(fn, namespace()):
            POOL.replace_workers()
        return fn


def configure(**defaults: Any) -> dict[str, Any]:
    """Set the defaults for later runs, and return them all. None restores a built-in default.

    It takes workers, threads, seed, timeout, max_memory, max_procs, quiet and on, like `map`, and
    idle_timeout: the seconds after which unused workers are released.
    """
    with hidden_frames():
        DEFAULTS.options = DEFAULTS.options.changed(**defaults)
    POOL.idle_timeout_changed()
    return DEFAULTS.options.as_dict()


def get_context() -> SpawnContext:
    """Return a `multiprocessing` context whose processes, pools and queues take a cell's objects.

    Pass it as ``multiprocessing_context=`` of a DataLoader, or ``mp_context=`` of an executor.
    """
    from . import mp

    return cast("SpawnContext", mp.get_context())


def install() -> None:
    """Have `multiprocessing`, `multiprocess`, DataLoader and joblib start processes with nbpar."""
    from . import mp

    mp.install()


def uninstall() -> None:
    """Undo `install`."""
    from . import mp

    mp.uninstall()


def stats() -> Stats:
    """Return the current memory, descriptors and CPU of this process and all its descendants."""
    return MONITOR.stats(exact=True)


def report() -> Report:
    """Return where the time of the last run went, and what limited it.

    A notebook shows that as a picture, and `print` as text. Its attributes have the figures.
    """
    with hidden_frames():
        return of_last_run()


def shutdown() -> None:
    """Cancel the jobs, end the workers and free the shared memory. The next run starts anew."""
    cancel_all()
    cluster.shutdown()
    POOL.shutdown()
