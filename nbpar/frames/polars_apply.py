"""This module runs polars' counterparts of `apply`: `map_rows`, `map_elements` and `map_groups`."""

import copy
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from .items import ApplyCall, Items, WindowedItems, record_and_replay, shown

_POSITION = "nbpar row position"


class PolarsRows(WindowedItems):
    """These are a frame's rows, as tuples."""

    def __init__(self, frame: Any) -> None:
        super().__init__(*frame.shape)
        self._frame = frame

    def read(self, start: int, stop: int) -> Iterator[Any]:
        rows: list[Any] = self.batch(start, stop).rows()
        return iter(rows)

    def batch(self, start: int, stop: int) -> Any:
        return self._frame.slice(start, stop - start)


class PolarsGroups(WindowedItems):
    """These are the groups whose rows have these positions, which are a Series of lists."""

    def __init__(self, frame: Any, positions: Any) -> None:
        super().__init__(len(positions), 1)
        self._frame, self._positions = frame, positions

    def read(self, start: int, stop: int) -> Iterator[Any]:
        return (self._frame[self._positions[group]] for group in range(start, stop))


def to_rows(frame: Any, call: ApplyCall) -> Any:
    call.require_axis("a polars DataFrame, whose function gets each row", 1, "columns")
    if frame.is_empty():
        return frame.map_rows(call.call_here, **call.keywords)
    results = iter(call.map(call.function, Items(PolarsRows(frame), "row {}".format, frame)))
    polars = sys.modules["polars"]
    blank_rows = polars.select(polars.repeat(None, frame.height))
    return blank_rows.map_rows(lambda _: next(results), **call.keywords)


def to_series(series: Any, call: ApplyCall) -> Any:
    call.require_axis("a Series", 0, "index")
    skips_nulls = call.keywords.get("skip_nulls", True)

    def name(_: Sequence[Any], index: int) -> str:
        return f"row {series.is_not_null().arg_true()[index] if skips_nulls else index}"

    first_keywords = {"skip_nulls": skips_nulls, "return_dtype": sys.modules["polars"].Int64}
    return record_and_replay(call, series.map_elements, name, first_keywords)


def snapshot_groups(grouped: Any) -> Any:
    copied = copy.copy(grouped)
    copied.df = grouped.df.clone()
    return copied


def to_groups(grouped: Any, call: ApplyCall) -> Any:
    call.require_axis("a GroupBy", 0, "index")
    if (frame := grouped.df).is_empty():
        return grouped.map_groups(call.call_here)
    numbered = copy.copy(grouped)
    numbered.df = frame.with_row_index(_POSITION)
    polars = sys.modules["polars"]
    # In the order of their first rows, the groups are the same in every call, as a seed needs.
    groups = numbered.agg(_POSITION).sort(polars.col(_POSITION).list.first())

    def name(index: int) -> str:
        *key, _ = groups.row(index)
        return f"group {shown(key[0] if len(key) == 1 else tuple(key))}"

    results = call.map(call.function, Items(PolarsGroups(frame, groups[_POSITION]), name, frame))
    for index, result in enumerate(results):
        if not isinstance(result, polars.DataFrame):
            raise TypeError(
                "The function of a polars GroupBy must return a polars DataFrame; "
                f"the result for {name(index)} is of type {type(result).__name__}."
            )
    return polars.concat(results)
