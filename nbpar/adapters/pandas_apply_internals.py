"""This adapter runs pandas' `apply` with its loop over the rows or groups replaced."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple


def _row_operation(frame: Any, result_type: str | None = None) -> Any:
    from pandas.core.apply import frame_apply

    # Nothing calls `len`. It only tells pandas that the function is an ordinary one.
    return frame_apply(frame, len, axis=1, result_type=result_type, args=(), kwargs={})


def rows_of(frame: Any) -> Iterator[Any]:
    """Return the rows as ``frame.apply(..., axis=1)`` passes them. It may refill one Series."""
    rows: Iterator[Any] = _row_operation(frame).series_generator
    return rows


def apply_to_rows(frame: Any, map_rows: Callable[[], list[Any]], result_type: str | None) -> Any:
    """Return what ``frame.apply(..., axis=1)`` makes of the results of ``map_rows()``."""
    from pandas.core.dtypes.common import is_sequence

    operation = _row_operation(frame, result_type)  # This checks `result_type` before any work.
    results = map_rows()
    if is_sequence(results[0]):
        combined = operation.wrap_results(dict(enumerate(results)), frame.index)
    else:  # pandas does the same through a dict, which takes twice the memory of the numbers in it.
        combined = frame._constructor_sliced(results)
        combined.index = frame.index
    return combined.__finalize__(frame, method="apply")


def group_of(data: Any, rows: slice, key: Any) -> Any:
    """Return some rows as a GroupBy's `apply` passes them."""
    group = data._slice(rows)
    object.__setattr__(group, "name", key)
    return group


def with_data(grouped: Any, data: Any) -> Any:
    """Return a GroupBy with the same groups, over a copy of its data."""
    changed = copy.copy(grouped)
    changed.obj, changed._cache = data, {}
    return changed


class Groups(NamedTuple):
    """This says which rows are in each group."""

    keys: list[Any]
    #: These are the positions of the first group's rows, then of the second's, and so on.
    order: Any
    #: This has where each group begins in `order`, and then where the last one ends.
    starts: Any


def _groups(own_loop: Callable[..., Any], rows: int) -> Groups:
    """Find the groups by running pandas' own loop on the rows' positions."""
    numpy = sys.modules["numpy"]
    numbers = sys.modules["pandas"].Series(numpy.arange(rows, dtype=numpy.min_scalar_type(-rows)))
    found, _ = own_loop(lambda group: (group.name, group._values), numbers)
    keys, positions = zip(*found, strict=True)
    return Groups(list(keys), numpy.concatenate(positions), numpy.cumsum([0, *map(len, positions)]))


def apply_to_groups(
    grouped: Any,
    function: Callable[[Any], Any],
    map_groups: Callable[[Callable[[Any], Any], Any, Groups], tuple[list[Any], bool]],
    keywords: dict[str, Any],
) -> Any:
    """Return ``grouped.apply(function)``, with ``map_groups`` in place of its loop.

    That gets the function, the data and its groups. It returns the results, and whether every one
    of them has its group's index.
    """
    # pandas 2.2 renamed the first of these, and pandas 2.1 the second.
    attribute = "_grouper" if "_grouper" in vars(grouped) else "grouper"
    grouper = getattr(grouped, attribute)
    method = "apply_groupwise" if hasattr(grouper, "apply_groupwise") else "apply"
    own_loop = getattr(grouper, method)

    def loop(function: Callable[[Any], Any], data: Any, axis: int = 0) -> tuple[list[Any], bool]:
        if axis or not grouper.ngroups:  # Only pandas 2 can group columns.
            result: tuple[list[Any], bool] = own_loop(function, data, *[axis] * bool(axis))
            return result
        results, keep_their_index = map_groups(function, data, _groups(own_loop, len(data)))
        return results, not keep_their_index

    changed = copy.copy(grouped)
    vars(changed)[attribute] = copy.copy(grouper)
    vars(vars(changed)[attribute])[method] = loop
    return changed.apply(function, **keywords)
