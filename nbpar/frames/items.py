"""This module has the two ways in which a frame's parts become the items of a map.

Rows and groups are built in the workers, from a frame that is sent once (`WindowedItems`). Values
and columns are cheap to list, so the library itself lists them in the kernel (`record_and_replay`).
"""

import abc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nbpar.runtime.common.batches import SlicedDataset
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.state import STATE
from nbpar.runtime.common.tasks import FunctionWrapper
from nbpar.transfer.objects.type_checks import is_instance

#: A window has about this many cells at most, which bounds a worker's own memory.
_WINDOW_CELLS = 100_000


class Items(NamedTuple):
    """These are the items of one map."""

    values: Any
    #: This returns what messages call the item at an index, such as ``row 'b'``.
    name: Callable[[int], str]
    #: This is the data that each worker gets whole, if there is any.
    shared: Any = None


class ApplyCall(NamedTuple):
    """This is what a call of `nbpar.apply` asks of the library."""

    function: Callable[[Any], Any]
    axis: Any
    keywords: dict[str, Any]
    #: This calls a function on each item in the workers, and returns the results in order.
    map: Callable[[Callable[[Any], Any], Items], list[Any]]

    def require_axis(self, data: str, *allowed: object) -> None:
        if self.axis is not None and self.axis not in allowed:
            raise ValueError(f"axis={self.axis!r} has no meaning for {data}. Leave it out.")

    def call_here(self, value: Any) -> Any:
        """Call the function in this process, as a library does to learn an empty result's type."""
        return completed(self.function(value))


@dataclass
class WithArguments(FunctionWrapper):
    """This calls a function with the item first, and ``args`` after it."""

    args: tuple[Any, ...]

    def __call__(self, item: Any) -> Any:
        return self.function(item, *self.args)


class WindowedItems(SlicedDataset):
    """This is a dataset that builds its items from a window of consecutive rows at a time.

    Slicing a frame takes far longer than stepping to its next row. So a worker slices once for its
    chunk, and each item that follows the one before is a step.
    """

    _window: Iterator[Any]
    _next = _stop = 0

    def __init__(self, count: int, width: int) -> None:
        self._count = count
        self.window_rows = max(1, _WINDOW_CELLS // max(1, width))

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> Iterator[Any]:
        """Return the items from ``start`` up to ``stop``."""

    def batch(self, start: int, stop: int) -> Any:
        """Return what the function gets for these items, with ``batch_size=``."""
        return list(self.read(start, stop))

    def window_stop(self, start: int) -> int:
        """Return the index after the last item that fits in a window from ``start``."""
        return start + self.window_rows

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if type(index) is slice:
            return self.batch(index.start, index.stop)
        if index >= self._count:
            raise IndexError(index)
        if index != self._next or index == self._stop:
            wanted = STATE.run.chunk_end if STATE.run.chunk_end > index else self._count
            self._stop = min(wanted, self._count, self.window_stop(index))
            self._window = self.read(index, self._stop)
        self._next = -1  # If the step fails, the window is of no more use.
        item = next(self._window)
        self._next = index + 1
        return item

    def __getstate__(self) -> dict[str, Any]:
        return {
            n: value for n, value in vars(self).items() if n not in ("_window", "_next", "_stop")
        }


def record_and_replay(
    call: ApplyCall,
    apply: Callable[..., Any],
    name: Callable[[Sequence[Any], int], str],
    first_keywords: dict[str, Any],
) -> Any:
    """Run the library's ``apply`` twice: to list what it passes, and to combine the results.

    The first run has ``first_keywords``, since it gets numbers in place of the real results.
    """
    values: list[Any] = []

    def record(value: Any) -> int:
        _refuse_whole_index(value)
        values.append(value)
        return len(values)

    def replay(value: Any) -> Any:
        _refuse_whole_index(value)
        return next(results)

    apply(record, **first_keywords)
    results = iter(call.map(call.function, Items(values, lambda index: name(values, index))))
    return apply(replay, **call.keywords)


def _refuse_whole_index(value: Any) -> None:
    """pandas 2.0 first offers all its dates as one index, and goes value by value if that fails."""
    if type(value).__name__ in ("DatetimeIndex", "TimedeltaIndex", "PeriodIndex"):
        raise TypeError


def shown(label: Any) -> str:
    """Return a label or a key as the user would type it, without the names of numpy's types."""
    if type(label) is tuple:
        return f"({', '.join(map(shown, label))}{',' * (len(label) == 1)})"
    if is_instance(label, "numpy", "number", "bool_", "str_"):
        label = label.item()
    text = repr(label)
    return text if len(text) <= 100 else f"{text[:97]}..."
