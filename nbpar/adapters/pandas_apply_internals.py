"""This adapter runs pandas' `apply` with its loop over the rows or groups replaced."""

import copy
import sys
from collections.abc import Callable, Iterator
from typing import Any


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
    operation = _row_operation(frame, result_type)  # This checks `result_type` before any work.
    combined = operation.wrap_results(dict(enumerate(map_rows())), frame.index)
    return combined.__finalize__(frame, method="apply")


def group_of(data: Any, rows: slice, key: Any) -> Any:
    """Return some rows as a GroupBy's `apply` passes them."""
    group = data._slice(rows)
    object.__setattr__(group, "name", key)
    return group


def apply_to_groups(
    grouped: Any,
    function: Callable[[Any], Any],
    map_groups: Callable[[Callable[[Any], Any], Any, list[Any], list[Any]], tuple[list[Any], bool]],
    keywords: dict[str, Any],
) -> Any:
    """Return ``grouped.apply(function)``, with ``map_groups`` in place of its loop.

    That gets the function, the data, and each group's key and row positions. It returns the
    results, and whether every one of them has its group's index.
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
        numbers = sys.modules["pandas"].Series(sys.modules["numpy"].arange(len(data)))
        found, _ = own_loop(lambda group: (group.name, group.to_numpy()), numbers)
        keys, positions = map(list, zip(*found, strict=True))
        del numbers, found
        results, keep_their_index = map_groups(function, data, keys, positions)
        return results, not keep_their_index

    changed = copy.copy(grouped)
    vars(changed)[attribute] = copy.copy(grouper)
    vars(vars(changed)[attribute])[method] = loop
    return changed.apply(function, **keywords)
