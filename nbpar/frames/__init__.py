"""`nbpar.apply` is a map over a frame's rows, groups or values.

Its result must be exactly the library's own, whose rules for combining results are many and change
between versions. So the library's own `apply` still runs in the kernel, and only its calls of the
function are moved to the workers. nbpar repeats one rule, to save memory: the scalar results of a
pandas frame's rows make a Series.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

from nbpar.transfer.objects.type_checks import is_instance
from . import pandas_apply, polars_apply
from .items import ApplyCall


class DataKind(NamedTuple):
    """This says how to apply a function to one type of data."""

    module: str
    classes: tuple[str, ...]
    apply: Callable[[Any, ApplyCall], Any]
    #: This returns a copy whose rows and labels no later change to the data can alter.
    snapshot: Callable[[Any], Any]
    #: These keywords of the library's own method are passed on to it.
    keywords: tuple[str, ...] = ()


_KINDS = [
    DataKind(
        "pandas",
        ("DataFrame",),
        pandas_apply.to_frame,
        pandas_apply.snapshot,
        ("raw", "result_type"),
    ),
    DataKind("pandas", ("Series",), pandas_apply.to_series, pandas_apply.snapshot),
    DataKind(
        "pandas.core.groupby",
        ("DataFrameGroupBy", "SeriesGroupBy"),
        pandas_apply.to_groups,
        pandas_apply.snapshot_groups,
        ("include_groups",),
    ),
    DataKind(
        "polars",
        ("DataFrame",),
        polars_apply.to_rows,
        copy.copy,
        ("return_dtype", "inference_size"),
    ),
    DataKind(
        "polars", ("Series",), polars_apply.to_series, copy.copy, ("return_dtype", "skip_nulls")
    ),
    DataKind(
        "polars.dataframe.group_by",
        ("GroupBy",),
        polars_apply.to_groups,
        polars_apply.snapshot_groups,
    ),
]

#: By module and class, this says what to do with data that `apply` does not take.
_REMEDIES = {
    (
        "collections.abc",
        "Callable",
    ): "The data comes first, as in nbpar.apply(df, function, axis=1).",
    ("polars", "LazyFrame"): "Call its .collect() first.",
    ("polars", "Expr"): 'Pass the column itself, as in nbpar.apply(df["x"], function).',
    ("pandas.core.resample", "Resampler"): (
        'Group by time instead, as in df.groupby(pd.Grouper(freq="D")).'
    ),
    ("pandas.core.window.rolling", "BaseWindow"): (
        "nbpar.map(function, windows) gives a list with a result for each window, "
        "also for the short ones at the start."
    ),
}


def kind_of(data: object) -> DataKind:
    for kind in _KINDS:
        if is_instance(data, kind.module, *kind.classes):
            return kind
    remedies = (text for where, text in _REMEDIES.items() if is_instance(data, *where))
    remedy = next(remedies, "For other items, use nbpar.map(function, items).")
    raise TypeError(
        "nbpar.apply takes a DataFrame, a Series or a GroupBy, of pandas or polars; "
        f"got a {type(data).__name__}.\n  {remedy}"
    )
