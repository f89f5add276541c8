"""This module checks the arguments of the public functions, and prepares the work that they ask for.

Each function here takes a public function's ``locals()``.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType
from typing import Any

from . import cluster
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
from .runtime.debugging.failed_items import MapFailures
from .runtime.run import reporter, work
from .runtime.run.feed import Feed
from .runtime.run.lease import Lease
from .runtime.run.work import MapCall, Work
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
    options = DEFAULTS.options.with_(**given)
    background, profile = arguments.get("background", False), arguments["profile"]
    options = options.for_one_call(background=background, profile=profile)
    options, backend = cluster.choose_backend(options)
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
    if type(fn) is FunctionType and not vars(fn) and not {*given} & {*fn.__code__.co_varnames}:
        return  # This is the usual case, and much quicker to see than a signature.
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


class ItemOptions:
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

    def call(self, function: Callable[..., Any], feed: Feed, named: Named) -> MapCall:
        on_failure = MapFailures(function, feed, self.options, namespace())
        if self.batch_size:
            function = BatchFunction(function, feed.datasets, feed.star)
        elif feed.datasets or feed.star:
            function = MappedFunction(function, feed.datasets, feed.star)
        task = Task(function, namespace(), [*named, (self.fn, "function")])
        return MapCall(
            task, feed, self.options, self._lease, self._collect, self._retries, on_failure
        )


def map_call(public: Any, arguments: Arguments, feed_type: type[Feed] = Feed) -> MapCall:
    """Return what a call of `map` or `imap` asks for."""
    inputs = arguments["iterables"]
    require_callable(arguments["fn"], "nbpar.map(process, items)")
    checked = ItemOptions(public, arguments, len(inputs))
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
    return checked.call(checked.fn, feed, [(data, "dataset") for data in feed.datasets.values()])


def _hint_at_frame(source: Any, options: Options) -> None:
    if is_instance(source, "pyarrow", "Table", "RecordBatch"):
        _hint(options, "the items of a table are its columns. For its rows, add batch_size=.")
    for library, items in (("pandas", "column names"), ("polars", "columns")):
        if is_instance(source, library, "DataFrame"):
            name = name_in(namespace(), source) or "df"
            remedy = f"For its rows, use nbpar.apply({name}, function, axis=1)."
            _hint(options, f"the items of a DataFrame are its {items}. {remedy}")


def map_work(call: MapCall, arguments: Arguments, cleanup: contextlib.ExitStack) -> Work[Any]:
    """Return the work whose result is a list, or the folder that the argument ``to`` names."""
    if arguments["to"] is None and arguments["if_changed"] == "raise":
        return work.map_items(call)
    from .store.storing import map_to

    return map_to(arguments["to"], arguments["if_changed"], call, cleanup)
