"""These are the public functions. Their docstrings are the user's help."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Protocol, TypeVar, cast, overload

from . import cluster
from .ddp.group import TorchGroup
from .runtime.common.options import DEFAULTS, NAMES, Options, unknown_keyword, whole_number
from .runtime.common.tasks import MappedFunction, SpawnedFunction, Task
from .runtime.common.user_frames import hidden_frames
from .runtime.handles import PerWorker
from .runtime.monitor.monitor import MONITOR
from .runtime.pool.local import POOL
from .runtime.run import jobs
from .runtime.run.feed import Feed
from .runtime.run.lease import Lease
from .runtime.run.stream_feed import StreamFeed
from .runtime.sync.setups import SETUPS
from .transfer.objects.type_checks import is_dataset
from .watch.stats import Stats

if TYPE_CHECKING:
    from multiprocessing.context import SpawnContext
else:  # `typing.get_type_hints` needs the name, and importing multiprocessing is slow.
    SpawnContext = Any

T = TypeVar("T")


class _Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _require_callable(fn: object, usage: str) -> None:
    if not callable(fn):
        got = type(fn).__name__
        raise TypeError(f"The first argument must be a function, as in {usage}; got a {got}.")


def _options_and_lease(arguments: dict[str, Any]) -> tuple[Options, Lease]:
    """Return the options among a public function's arguments, and where its workers come from."""
    if unknown := arguments["unknown"]:
        raise unknown_keyword(next(iter(unknown)), arguments.keys() - {"unknown"})
    given = {name: arguments[name] for name in arguments.keys() & NAMES}
    options, backend = cluster.choose_backend(DEFAULTS.options.with_(**given))
    return options, Lease(backend)


def _map_job(arguments: dict[str, Any], feed_type: type[Feed] = Feed) -> jobs.MapJob:
    """Check the arguments of `map` or `imap`, and return the job that they describe."""
    options, lease = _options_and_lease(arguments)
    fn, inputs, errors = arguments["fn"], arguments["iterables"], arguments["errors"]
    _require_callable(fn, "nbpar.map(process, items)")
    if not inputs:
        raise TypeError("Give the items after the function, as in nbpar.map(process, items).")
    for source in inputs:
        is_iterable = isinstance(source, Iterable)
        if not (is_iterable or is_dataset(source) or hasattr(source, "__getitem__")):
            raise TypeError(
                f"The items must be an iterable or a dataset; got {type(source).__name__}. "
                "Options go by name, as in nbpar.map(process, items, workers=4)."
            )
    if errors not in ("raise", "collect"):
        raise ValueError(f'errors must be "raise" or "collect"; got {errors!r}')
    retries = whole_number("retries", arguments["retries"], 0, "2")
    feed = feed_type(inputs)
    function = MappedFunction(fn, feed.datasets, feed.star) if feed.datasets or feed.star else fn
    named = [*((dataset, "dataset") for dataset in feed.datasets.values()), (fn, "function")]
    task = Task(function, _namespace(), named)
    return jobs.MapJob(task, feed, options, lease, errors == "collect", retries)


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
    **unknown: NoReturn,
) -> Sequence[T]:
    """Call ``fn`` on every item in worker processes, and return the results in order.

    Several iterables give several arguments, as with the built-in ``map``. For a map-style
    dataset, an array or a tensor, ``dataset[i]`` itself runs in the workers.

    to: a folder. The results are written there, and come back as a lazy sequence in place of a
        list. The same call again computes only what is missing. See also `load`.
    if_changed: what to do when the folder's results came from another function, other values or
        other items: "raise", "resume" (keep them) or "restart" (discard them).
    workers: how many processes; by default the CPUs granted, or fewer if memory runs short.
        0 runs in this process.
    errors: "collect" puts a failed item's exception in its place, and goes on.
    retries: how many more tries an item gets after it raises, crashes or times out.
    timeout: seconds for each item.
    seed: makes random draws repeat, whatever the number of workers.
    threads: BLAS and torch threads for each worker.
    max_memory: the most that the run may use, such as "2GB"; by default, nearly all that is free.
    max_procs: the most processes that may be alive at once, the workers' own children included.
    quiet: no progress and no hints.
    on: a Dask client or a scheduler's address, to run on that cluster; "local" for this machine.
    """
    with hidden_frames():
        job = _map_job(locals())
        if to is None and if_changed == "raise":
            return jobs.map_items(job)
        from .store.job import map_to

        return map_to(to, if_changed, job)


def imap(
    fn: Callable[..., T],
    *iterables: Iterable[Any] | _Dataset,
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
    **unknown: NoReturn,
) -> Generator[T, None, None]:
    """Do as `map` does, but yield the results in order as they come, reading only a little ahead.

    Work starts, and the notebook's variables are read, when the first result is asked for.
    Closing or dropping the iterator stops the work.
    """
    with hidden_frames():
        return jobs.iterate_items(_map_job(locals(), StreamFeed))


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
    **unknown: NoReturn,
) -> list[T]:
    """Call ``fn(rank, *args)`` on every worker at once, and return the results by rank.

    With ``ddp``, the ranks are a `torch.distributed` group. The other keywords are those of `map`.
    """
    with hidden_frames():
        _require_callable(fn, "nbpar.spawn(train, args=(model,))")
        if not isinstance(args, (tuple, list)):
            got = type(args).__name__
            raise TypeError(f"args must be a tuple, as in args=(data,); got a {got}.")
        options, lease = _options_and_lease(locals())
        named = [*((arg, f"args[{at}]") for at, arg in enumerate(args)), (fn, "function")]
        task = Task(
            SpawnedFunction(fn, tuple(args)), _namespace(), named, [TorchGroup()] if ddp else []
        )
        return jobs.on_every_rank(task, options, lease)[0]


def per_worker(factory: Callable[[], T]) -> T:
    """Return a stand-in for a handle that cannot be sent: a database, an HDF5 file, a lock.

    ``factory()`` runs once in each process that uses the stand-in, on first use.
    """
    _require_callable(factory, "nbpar.per_worker(lambda: sqlite3.connect(path))")
    return cast(T, PerWorker(factory))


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
            _require_callable(fn, "nbpar.setup(prepare), with no parentheses after its name")
        if clear and SETUPS.entries:
            SETUPS.clear()
            POOL.replace_workers()
        if fn is not None and SETUPS.add_function(fn, _namespace()):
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
    """Have plain `multiprocessing`, `multiprocess` and DataLoader start processes with nbpar."""
    from . import mp

    mp.install()


def uninstall() -> None:
    """Undo `install`."""
    from . import mp

    mp.uninstall()


def stats() -> Stats:
    """Return the current memory, descriptors and CPU of this process and all its descendants."""
    return MONITOR.stats(exact=True)


def shutdown() -> None:
    """End the workers and free the shared memory now. The next run starts new ones."""
    cluster.shutdown()
    POOL.shutdown()
