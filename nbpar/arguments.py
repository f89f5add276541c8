"""This module checks the arguments of the public functions, and builds the jobs that they ask for.

Each function here takes a public function's ``locals()``.
"""

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from . import cluster, frames
from .frames.items import ApplyCall, Items, WithArguments
from .runtime.common.batches import BatchFunction
from .runtime.common.options import (
    DEFAULTS,
    NAMES,
    Options,
    how_to_pass,
    if_it_is_the_functions,
    unknown_keyword,
    whole_number,
)
from .runtime.common.tasks import MappedFunction, Task
from .runtime.run import failures, jobs, partial, reporter
from .runtime.run.feed import Feed
from .runtime.run.lease import Lease
from .transfer.code.code_names import name_in
from .transfer.objects.type_checks import is_dataset, is_instance

Arguments = dict[str, Any]
#: Each entry is a value that the user passed, and what to call it if it has no name.
Named = list[tuple[Any, str]]


def namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def require_callable(fn: object, usage: str, which: str = "first") -> None:
    if not callable(fn):
        got = type(fn).__name__
        raise TypeError(f"The {which} argument must be a function, as in {usage}; got a {got}.")


def named_args(args: object) -> Named:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, as in args=(data,); got a {type(args).__name__}.")
    return [(arg, f"args[{at}]") for at, arg in enumerate(args)]


def _with_keywords(fn: Callable[..., Any], kwargs: object) -> Callable[..., Any]:
    if kwargs is None:
        return fn
    if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
        wanted = 'a dict whose keys are names, as in kwargs={"scale": 2}'
        raise TypeError(f"kwargs must be {wanted}; got {kwargs!r:.60}")
    return functools.partial(fn, **kwargs) if kwargs else fn


def options_and_lease(
    arguments: Arguments, also_known: Collection[str] = ()
) -> tuple[Options, Lease]:
    """Return the options among the arguments, and where the workers come from."""
    for name in arguments["unknown"]:
        if name not in also_known:
            raise unknown_keyword(name, {*arguments, *also_known} - {"unknown"})
    given = {name: arguments[name] for name in arguments.keys() & NAMES}
    options, backend = cluster.choose_backend(DEFAULTS.options.with_(**given))
    return options, Lease(backend)


def _hint(options: Options, text: str) -> None:
    reporter.choose(quiet=options.quiet).hint(text)


def hint_at_shared_names(
    public: Callable[..., Any], arguments: Arguments, fn: Any, positional: int, options: Options
) -> None:
    """Say so if a keyword that nbpar took is also a parameter of ``fn`` that gets no value."""
    defaults = public.__kwdefaults__ or {}
    given = [name for name, default in defaults.items() if arguments[name] is not default]
    if not given or options.quiet:
        return
    try:
        signature = inspect.signature(fn)
        filled = {
            *signature.bind_partial(*range(positional)).arguments,
            *getattr(fn, "keywords", ()),
        }
    except (TypeError, ValueError):  # It has no signature, or the call will fail anyway.
        return
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    for name, parameter in signature.parameters.items():
        if name in given and name not in filled and parameter.kind in kinds:
            _hint(
                options,
                f"{name}= is an option of nbpar, so the function's own `{name}` does not get it. "
                f"To set that, {how_to_pass(name, arguments)}.",
            )


class _ItemOptions:
    """These are the checked arguments that `map`, `imap` and `apply` have in common."""

    def __init__(
        self, public: Any, arguments: Arguments, positional: int, also_known: Collection[str] = ()
    ) -> None:
        self.options, self._lease = options_and_lease(arguments, also_known)
        if (errors := arguments["errors"]) not in ("raise", "collect"):
            advice = if_it_is_the_functions("errors", arguments)
            raise ValueError(f'errors must be "raise" or "collect"; got {errors!r}. {advice}')
        self._collect = errors == "collect"
        self._retries = whole_number("retries", arguments["retries"], 0, "2")
        size = arguments["batch_size"]
        self.batch_size = None if size is None else whole_number("batch_size", size, 1, "32")
        self.fn = _with_keywords(arguments["fn"], arguments["kwargs"])
        hint_at_shared_names(public, arguments, self.fn, positional, self.options)

    def job(self, function: Callable[..., Any], feed: Feed, named: Named) -> jobs.MapJob:
        if self.batch_size:
            function = BatchFunction(function, feed.datasets, feed.star)
        elif feed.datasets or feed.star:
            function = MappedFunction(function, feed.datasets, feed.star)
        task = Task(function, namespace(), [*named, (self.fn, "function")])
        return jobs.MapJob(task, feed, self.options, self._lease, self._collect, self._retries)


def map_job(public: Any, arguments: Arguments, feed_type: type[Feed] = Feed) -> jobs.MapJob:
    """Return the job that a call of `map` or `imap` describes."""
    inputs = arguments["iterables"]
    require_callable(arguments["fn"], "nbpar.map(process, items)")
    checked = _ItemOptions(public, arguments, len(inputs))
    if not inputs:
        raise TypeError("Give the items after the function, as in nbpar.map(process, items).")
    for source in inputs:
        is_iterable = isinstance(source, Iterable)
        if not (is_iterable or is_dataset(source) or hasattr(source, "__getitem__")):
            raise TypeError(
                f"The items must be an iterable or a dataset; got {type(source).__name__}. "
                "Options go by name, as in nbpar.map(process, items, workers=4)."
            )
        if not checked.batch_size:
            _hint_at_frame(source, checked.options)
    feed = feed_type(inputs, checked.batch_size)
    return checked.job(checked.fn, feed, [(data, "dataset") for data in feed.datasets.values()])


def _hint_at_frame(source: Any, options: Options) -> None:
    if is_instance(source, "pyarrow", "Table", "RecordBatch"):
        _hint(options, "the items of a table are its columns. For its rows, add batch_size=.")
    for library, items in (("pandas", "column names"), ("polars", "columns")):
        if is_instance(source, library, "DataFrame"):
            name = name_in(namespace(), source) or "df"
            remedy = f"For its rows, use nbpar.apply({name}, function, axis=1)."
            _hint(options, f"the items of a DataFrame are its {items}. {remedy}")


def run_map(job: jobs.MapJob, to: Any, if_changed: str) -> Sequence[Any]:
    """Return a job's results, as a list or from the folder that ``to`` names."""
    if to is None and if_changed == "raise":
        return jobs.map_items(job)
    from .store.job import map_to

    return map_to(to, if_changed, job)


def run_apply(public: Any, arguments: Arguments) -> Any:
    """Return the result of a call of `apply`."""
    data = arguments["data"]
    kind = frames.kind_of(data)
    require_callable(arguments["fn"], "nbpar.apply(df, process, axis=1)", "second")
    args = named_args(arguments["args"])
    checked = _ItemOptions(public, arguments, 1 + len(args), kind.keywords)
    label = name_in(namespace(), data) or name_in(namespace(), getattr(data, "obj", data)) or "data"
    finished: list[Any] = []

    def map_items(function: Callable[[Any], Any], items: Items) -> list[Any]:
        finished.clear()  # pandas 2 tries a GroupBy again without its keys, after a TypeError.
        feed = Feed([items.values], checked.batch_size)
        feed.name_of_index = items.name
        shared = [] if items.shared is None else [(items.shared, label)]
        job = checked.job(function, feed, [*shared, *args])
        finished.extend(run_map(job, arguments["to"], arguments["if_changed"]))
        return finished

    function = WithArguments(checked.fn, tuple(arguments["args"])) if args else checked.fn
    call = ApplyCall(function, arguments["axis"], arguments["unknown"], map_items)
    try:
        return kind.apply(data, call)
    except BaseException as error:
        if finished:
            library = kind.module.partition(".")[0]
            remedy = f"Every call had finished, and {library} was combining the results."
            failures.attach_partial(error, partial.of_blocks({0: finished}), remedy)
        raise
