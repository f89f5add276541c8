"""This module is a worker's side of the joblib backend."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import joblib

from nbpar.errors import warn
from nbpar.runtime.worker.call_runner import CallRunner
from nbpar.runtime.worker.lost_writes import ITEMS_WARNING
from nbpar.transfer.mutations import written_labels
from nbpar.transfer.objects import numpy_nan
from nbpar.transfer.payload import MappedSegment, current_unpacker

#: A task is a function, its arguments and its keywords, as `joblib.delayed` returns them.
JoblibTask = tuple[Callable[..., Any], Sequence[Any], dict[str, Any]]


class _Segments:
    """This arrives in a worker with the segments that hold the arrays of its chunk."""

    mapped: Sequence[MappedSegment] = ()

    def __reduce__(self) -> Any:
        return _arrived, ()


def _arrived() -> _Segments:
    segments = _Segments()
    segments.mapped = current_unpacker.get().mapped()
    return segments


def as_first(task: JoblibTask) -> SimpleNamespace:
    """Return the form in which the first task of a chunk travels.

    A task that cannot be sent ends up alone in a chunk, so its error uses the names given here.
    """
    function, args, kwargs = numpy_nan.marked(task)
    return SimpleNamespace(function=function, args=args, kwargs=kwargs, segments=_Segments())


@dataclass
class TaskRunner:
    """This calls a task, and gives any `Parallel` inside it the backend that joblib's rules name."""

    nested_backend: Any
    nested_n_jobs: int | None
    _has_checked: bool = False

    def __call__(self, task: JoblibTask | SimpleNamespace) -> Any:
        if isinstance(task, tuple):
            return self._call(*task)
        result = self._call(task.function, task.args, task.kwargs)
        # loky's large arrays are read-only, and ours are private copies. A task that returns
        # nothing may be meant to fill one. The worker's own check covers only smaller objects.
        if result is None and not self._has_checked:
            self._has_checked = True
            if written_labels(task.segments.mapped):
                warn(ITEMS_WARNING)
        return result

    def _call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with joblib.parallel_config(self.nested_backend, n_jobs=self.nested_n_jobs):
            return function(*args, **kwargs)


@dataclass
class InitializingRunner(CallRunner):
    """This runs an initializer first, as a pool's worker does, and lets the tasks keep state."""

    run_task: TaskRunner = field(kw_only=True)

    def __call__(self, task: Any) -> Any:
        return self.run_task(task)
