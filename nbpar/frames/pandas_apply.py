"""This module runs the `apply` of a pandas DataFrame, Series or GroupBy."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

from nbpar.adapters import pandas_apply_internals as internals
from nbpar.errors import add_note
from nbpar.runtime.common.options import OptionError
from nbpar.transfer.objects.type_checks import is_instance
from .items import ApplyCall, Items, record_and_replay, shown
from .pandas_parts import PandasGroups, PandasRows, RowFunction

_AXES = {None: 0, 0: 0, "index": 0, "rows": 0, 1: 1, "columns": 1}


def _name(noun: str, labels: Any, index: int) -> str:
    """Name a row or a column by its label, and also by its position if that is another number."""
    label = shown(labels[index])
    return f"{noun} {label}" + ("" if label == str(index) else f" (position {index})")


def _needs_no_workers(data: Any, call: ApplyCall) -> bool:
    """Return whether pandas calls the function about once, on all the data or on none."""
    return data.size == 0 or is_instance(call.function, "numpy", "ufunc")


def _run_here(data: Any, call: ApplyCall, **keywords: Any) -> Any:
    is_ufunc = is_instance(call.function, "numpy", "ufunc")
    return data.apply(call.function if is_ufunc else call.call_here, **keywords)


def snapshot(data: Any) -> Any:
    # From pandas 3 on, a change to the original makes its own copy first.
    return data.copy(deep=int(sys.modules["pandas"].__version__.partition(".")[0]) < 3)


def snapshot_groups(grouped: Any) -> Any:
    return internals.with_data(grouped, snapshot(grouped.obj))


def to_frame(frame: Any, call: ApplyCall) -> Any:
    if not isinstance(call.axis, (int, str, type(None))) or call.axis not in _AXES:
        raise OptionError("axis", "0 for each column or 1 for each row", "1", call.axis)
    axis, keywords = _AXES[call.axis], call.keywords
    if _needs_no_workers(frame, call):
        return _run_here(frame, call, axis=axis, **keywords)
    noun, labels = ("row", frame.index) if axis else ("column", frame.columns)
    name = functools.partial(_name, noun, labels)
    if not axis or keywords.get("raw") or keywords.get("result_type") == "broadcast":
        apply = functools.partial(frame.apply, axis=axis)
        try:
            return record_and_replay(call, apply, lambda _, index: name(index), keywords)
        except (KeyError, AttributeError) as error:
            if not axis:
                _note_missing_axis(error, frame)
            raise

    def map_rows() -> list[Any]:
        rows = PandasRows(frame)
        return call.map(RowFunction(call.function), Items(rows, name, rows.slices.shared))

    return internals.apply_to_rows(frame, map_rows, keywords.get("result_type"))


def _note_missing_axis(error: KeyError | AttributeError, frame: Any) -> None:
    missed = error.name if isinstance(error, AttributeError) else next(iter(error.args), None)
    if isinstance(missed, str) and missed in frame.columns:
        note = (
            f"{missed!r} is a column, and the function got the columns. For the rows, add axis=1."
        )
        add_note(error, note)


def to_series(series: Any, call: ApplyCall) -> Any:
    call.require_axis("a Series", 0, "index")
    if _needs_no_workers(series, call):
        return _run_here(series, call)

    def name(values: Sequence[Any], index: int) -> str:
        # For these types, pandas calls the function once for a value that many rows have.
        if is_instance(series.dtype, "pandas", "CategoricalDtype", "SparseDtype"):
            return f"the value {shown(values[index])}"
        return _name("row", series.index, index)

    return record_and_replay(call, series.apply, name, {})


def to_groups(grouped: Any, call: ApplyCall) -> Any:
    call.require_axis("a GroupBy", 0, "index")

    def map_groups(
        function: Callable[[Any], Any], data: Any, found: internals.Groups
    ) -> tuple[list[Any], bool]:
        groups, keys = PandasGroups(data, found), found.keys
        items = Items(groups, lambda index: f"group {shown(keys[index])}", groups.slices.shared)
        results = call.map(function, items)
        pandas = sys.modules["pandas"]
        kinds = pandas.DataFrame if data.ndim == 2 else (pandas.DataFrame, pandas.Series)
        return results, all(
            isinstance(result, kinds) and result.index.equals(groups.index_of(number))
            for number, result in enumerate(results)
        )

    return internals.apply_to_groups(grouped, call.function, map_groups, call.keywords)
