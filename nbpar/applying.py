"""This module prepares the work of `nbpar.apply`.

The library's own `apply` calls back for the map, and then combines its results (`frames`). A job
cannot wait inside that callback, since its run must be open before the call returns. So it runs the
library's `apply` twice, on a snapshot of the data: up to the callback, and later to its end.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any

from . import arguments, frames
from .errors import add_note
from .frames.items import ApplyCall, Items, WithArguments
from .runtime.report.timeline import LAST_RUN
from .runtime.run import failures, partial
from .runtime.run.feed import Feed
from .runtime.run.work import Work
from .transfer.code.code_names import name_in

Function = Callable[[Any], Any]


class _MapReached(BaseException):
    """This leaves the library's `apply` with the work of its map. No library catches it."""

    def __init__(self, work: Work[Any]) -> None:
        self.work = work


class Apply:
    """This is one call of `nbpar.apply`, whose ``locals()`` are ``given``."""

    def __init__(self, public: Any, given: arguments.Arguments) -> None:
        self._given, self._data, namespace = given, given["data"], arguments.namespace()
        self._kind = frames.kind_of(data := self._data)
        arguments.require_callable(given["fn"], "nbpar.apply(df, process, axis=1)", "second")
        self._args = arguments.named_args(given["args"])
        self._checked = arguments.ItemOptions(
            public, given, 1 + len(self._args), self._kind.keywords
        )
        self.options = self._checked.options
        self._label = name_in(namespace, data) or name_in(namespace, getattr(data, "obj", data))

    def prepare(self, cleanup: contextlib.ExitStack) -> Work[Any]:
        if not self.options.as_job:
            return Work(self._run_here)
        self._data = self._kind.snapshot(self._data)

        def leave(function: Function, items: Items) -> list[Any]:
            raise _MapReached(self._map_work(function, items, cleanup))

        try:
            value = self._apply(leave)
        except _MapReached as reached:
            work = reached.work
            return Work(lambda: self._apply(_only_once(work.finish)), work.driver, work.partial)
        return Work(lambda: value)

    def _map_work(
        self, function: Function, items: Items, cleanup: contextlib.ExitStack
    ) -> Work[Any]:
        feed = Feed([items.values], self._checked.batch_size)
        feed.name_of_index = items.name
        shared = [] if items.shared is None else [(items.shared, self._label or "data")]
        call = self._checked.call(function, feed, [*shared, *self._args])
        return arguments.map_work(call, self._given, cleanup)

    def _run_here(self) -> Any:
        began, value = time.perf_counter(), self._apply(self._run_map)
        LAST_RUN.note_apply(began)
        return value

    def _run_map(self, function: Function, items: Items) -> Any:
        with contextlib.ExitStack() as cleanup:
            return self._map_work(function, items, cleanup).finish()

    def _apply(self, run_map: Callable[[Function, Items], Any]) -> Any:
        given, fn, finished = self._given, self._checked.fn, list[Any]()

        def map_items(function: Function, items: Items) -> list[Any]:
            finished.clear()  # pandas 2 tries a GroupBy again without its keys, after a TypeError.
            finished.extend(run_map(function, items))
            return finished

        function = WithArguments(fn, tuple(given["args"])) if self._args else fn
        try:
            call = ApplyCall(function, given["axis"], given["unknown"], map_items)
            return self._kind.apply(self._data, call)
        except BaseException as error:
            if finished:
                library = self._kind.module.partition(".")[0]
                remedy = f"Every call had finished, and {library} was combining the results."
                failures.attach_partial(error, partial.of_blocks({0: finished}), remedy)
            raise


def _only_once(finish: Callable[[], Any]) -> Callable[[Function, Items], Any]:
    """Return a callback for a job's one map. pandas 2 may ask for a second, after a TypeError."""
    errors: list[BaseException] = []

    def run_map(_function: Function, _items: Items) -> Any:
        if errors:
            add_note(errors[0], "To leave the keys out of the groups, add include_groups=False.")
            raise errors.pop()
        errors.append(TypeError("pandas could not combine the results."))
        try:
            return finish()
        except TypeError as error:
            errors[0] = error
            raise

    return run_map
