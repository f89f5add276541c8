"""With ``batch_size=``, one call of the mapped function takes several items.

Everything else still counts items: the progress, the results, an error's `.partial` and a folder's
records. A chunk is a whole number of batches, and a batch succeeds or fails as one.
"""

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from nbpar import units
from nbpar.transfer.objects.type_checks import is_instance
from .coroutines import completed
from .tasks import MappedFunction

#: A batch of one of these is a slice of its rows. Any other input gives a list.
_SLICED = {
    "numpy": ["ndarray"],
    "torch": ["Tensor"],
    "pandas": ["DataFrame", "Series"],
    "polars": ["DataFrame", "Series"],
    "pyarrow": ["Table", "RecordBatch"],
    "xarray": ["DataArray"],
}


class SlicedDataset(abc.ABC):
    """This is the base of nbpar's own datasets whose batches are slices."""

    @abc.abstractmethod
    def __getitem__(self, index: int | slice) -> Any: ...


def is_sliced(data: object) -> bool:
    known = (is_instance(data, module, *names) for module, names in _SLICED.items())
    return isinstance(data, SlicedDataset) or any(known)


def _by_position(data: Any) -> Any:
    return data.iloc if is_instance(data, "pandas", "DataFrame", "Series") else data


def group(items: Iterable[tuple[int, Any]], size: int) -> Iterator[tuple[int, list[Any]]]:
    """Join items that follow each other into batches, and yield each with its first index."""
    start = 0
    batch: list[Any] = []
    for index, item in items:
        if batch and index != start + len(batch):
            yield start, batch
            batch = []
        start = start if batch else index
        batch.append(item)
        if len(batch) == size:
            yield start, batch
            batch = []
    if batch:
        yield start, batch


class BatchFunction(MappedFunction):
    """This calls a mapped function on a batch, and returns a list of one result for each item."""

    def __call__(self, items: Sequence[Any]) -> list[Any]:
        columns = zip(*items, strict=True) if self.star else [items]
        arguments = [self._argument(at, column) for at, column in enumerate(columns)]
        return call_on_batch(self.function, arguments, len(items))

    def _argument(self, at: int, column: Sequence[Any]) -> Any:
        return batch_of(self.datasets[at], column) if at in self.datasets else list(column)


def batch_of(data: Any, indices: Sequence[int]) -> Any:
    """Return a dataset's items at these consecutive indices."""
    if is_sliced(data):
        return _by_position(data)[indices[0] : indices[-1] + 1]
    return [data[index] for index in indices]


def call_on_batch(function: Callable[..., Any], arguments: list[Any], count: int) -> list[Any]:
    returned = completed(function(*arguments))
    results = _one_for_each(returned, count)
    _require_same_order(arguments[0], returned)
    return results


def _require_same_order(batch: Any, returned: Any) -> None:
    """Refuse a pandas result that has the batch's labels in another order, as after sorting."""
    if not all(is_instance(part, "pandas", "DataFrame", "Series") for part in (batch, returned)):
        return
    given, got = batch.index, returned.index
    is_new = is_instance(got, "pandas", "RangeIndex") and (got.start, got.step) == (0, 1)
    if not is_new and not got.equals(given) and set(got) == set(given):
        raise ValueError(
            "With batch_size=, results go to the items in order, but the function returned its "
            "rows in another order.\n  Put them back first, as in result.loc[batch.index]."
        )


def _one_for_each(returned: Any, count: int) -> list[Any]:
    rule = "With batch_size=, the function must return one result for each item, as in a list."
    is_scalar = getattr(returned, "ndim", None) == 0 or not isinstance(returned, Iterable)
    if is_scalar or isinstance(returned, (str, bytes, Mapping, Set)):
        what = "None" if returned is None else f"one {type(returned).__name__}"
        raise TypeError(f"{rule}\n  It got {units.count(count, 'item')}, and returned {what}.")
    if is_instance(returned, "pandas", "DataFrame"):  # A table would iterate over its columns.
        results = [row for _, row in returned.iterrows()]
    elif is_sliced(returned) and hasattr(type(returned), "schema"):
        results = [returned[row : row + 1] for row in range(len(returned))]
    else:
        results = list(returned)
    if len(results) != count:
        got = f"It got {units.count(count, 'item')}, and returned {len(results):,}."
        raise ValueError(f"{rule}\n  {got}")
    return results
