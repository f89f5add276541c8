"""These reducers send polars' columns as Arrow's, which polars takes over without a copy.

polars' own pickle writes every value into the stream, so each worker would hold a copy. It is
still used for small data, without pyarrow, and for a dtype that does not survive the trip through
Arrow, such as `Int128`. Polars copies a column from Arrow before it writes to it.
"""

import functools
import importlib
import re
import sys
from types import SimpleNamespace
from typing import Any

from nbpar.transfer.memory.arrow_slices import buffers_of
from nbpar.transfer.memory.views import SMALL
from nbpar.transfer.objects.type_checks import is_instance
from . import arrow
from .base import BasePickler

#: Less data than this is not worth importing pyarrow in every worker.
_LARGE = 1 << 20
#: For a slice of these dtypes, polars' own pickle has the strings of the whole column.
_UNCUT_STRINGS = re.compile(r"(Struct|Array|Map)\(.*(String|Binary)")


def size_of(data: Any) -> int:
    """Return roughly the bytes of a frame or series. polars leaves out each string's view."""
    strings = _dtypes(data).count(sys.modules["polars"].String)
    return int(data.estimated_size()) + 16 * len(data) * strings


def _dtypes(data: Any) -> list[Any]:
    return list(data.dtypes) if is_instance(data, "polars", "DataFrame") else [data.dtype]


def is_large(data: Any, least: int = _LARGE) -> bool:
    """Return whether polars' own pickle of a frame or series may have ``least`` bytes."""
    return size_of(data) >= least or any(
        dtype.is_nested() and _UNCUT_STRINGS.search(str(dtype)) for dtype in _dtypes(data)
    )


def reduce_frame(pickler: BasePickler, frame: Any) -> Any:
    pl = sys.modules["polars"]
    if type(frame) is not pl.DataFrame:
        return NotImplemented
    if is_large(frame):
        return arrow.with_owner(pickler, frame, _rebuild_frame, (frame.get_columns(),))
    return (_rebuild_frame, (frame.get_columns(),)) if pl.Object in frame.dtypes else NotImplemented


def _rebuild_frame(columns: list[Any]) -> Any:
    return importlib.import_module("polars").DataFrame({column.name: column for column in columns})


def reduce_series(pickler: BasePickler, series: Any) -> Any:
    pl = sys.modules["polars"]
    if type(series) is not pl.Series:
        return NotImplemented
    if series.dtype == pl.Object:  # polars refuses to pickle these.
        return pl.Series, (series.name, series.to_list(), pl.Object)
    # Inside an owner, the series is a column of a large frame.
    least = SMALL if pickler.buffer_owner else _LARGE
    if not (is_large(series, least) and travels_as_arrow(series.dtype)):
        return NotImplemented
    column, *coding = _to_arrow(series, pickler.notes)
    try:
        column.validate()  # This reads no values.
    except ValueError:  # polars 1.25 gives a wrong offset to a slice of structs with nulls.
        return NotImplemented
    parts = series.name, series.flags, column, *coding
    return arrow.with_owner(pickler, series, _rebuild_series, parts)


def travels_as_arrow(dtype: Any) -> bool:
    try:
        return not dtype.is_object() and _survives_arrow(dtype)
    except ImportError:  # This answer is not remembered, as the user may install pyarrow next.
        return False


@functools.lru_cache(256)
def _survives_arrow(dtype: Any) -> bool:
    """Return whether a dtype comes back from Arrow, which depends on both libraries' versions."""
    importlib.import_module("pyarrow")
    pl = sys.modules["polars"]
    try:
        return bool(_from_arrow(*_to_arrow(pl.Series([None], dtype=dtype), {})).dtype == dtype)
    except (Exception, pl.exceptions.PanicException):
        return False


def _to_arrow(series: Any, notes: dict[object, Any]) -> tuple[Any, Any, Any]:
    """Return a series' chunked array and, if that holds codes, their dtype and their categories.

    Through Arrow's own dictionary type, polars would make new codes in each worker.
    """
    pa, pl, dtype = sys.modules["pyarrow"], sys.modules["polars"], series.dtype
    if isinstance(dtype, pl.Enum):
        return pa.chunked_array(series.to_physical()), dtype, None
    if not isinstance(dtype, pl.Categorical):
        return pa.chunked_array(series), None, None
    if (key := ("polars categories", dtype)) not in notes:
        notes[key] = dtype.categories.to_series()
    codes, categories = series.to_physical(), notes[key]
    # The known categories include other columns'. Those are left out if they outnumber the rows,
    # or might use up the receiver's narrow codes.
    is_wasteful = len(categories) > len(series) or codes.dtype != pl.UInt32
    if is_wasteful and len(used := codes.drop_nulls().unique().sort()) < len(categories):
        codes, categories = (codes.rank("dense") - 1).cast(codes.dtype), categories.gather(used)
    return pa.chunked_array(codes), dtype, categories


def _from_arrow(column: Any, dtype: Any, categories: Any) -> Any:
    pl = importlib.import_module("polars")
    # Given the chunked array itself, polars would join its chunks.
    series = pl.Series(SimpleNamespace(__arrow_c_stream__=column.__arrow_c_stream__))
    if categories is not None:
        # Each process numbers its categories as it meets them. A worker that has met no others
        # gives them the sender's codes, and only then is the column used in place.
        known = categories.cast(dtype)
        if not known.to_physical().equals(pl.int_range(len(known), dtype=series.dtype, eager=True)):
            return known.gather(series)
    return series if dtype is None else series.cat.to(dtype)


def _rebuild_series(name: str, flags: dict[str, bool], *parts: Any) -> Any:
    series = _from_arrow(*parts).alias(name)
    is_sorted = flags["SORTED_ASC"] or flags["SORTED_DESC"]
    return series.set_sorted(descending=flags["SORTED_DESC"]) if is_sorted else series


def columns_of(data: Any) -> list[Any]:
    return data.get_columns() if is_instance(data, "polars", "DataFrame") else [data]


def summary(column: Any) -> Any:
    """Return what stands for a column's values in any process, however they lie in memory."""
    if column.dtype.is_object():
        return column.name, column.to_list()
    checksum = column.to_frame("values").with_row_index().hash_rows().sum()
    return column.name, str(column.dtype), checksum


def differ(old: Any, new: Any) -> bool:
    """Return whether a frame or series has been changed since ``old`` was cloned from it."""
    olds, news = columns_of(old), columns_of(new)
    if [(c.name, c.dtype) for c in olds] != [(c.name, c.dtype) for c in news]:
        return True
    # Addresses alone would not do, since some methods join a column's chunks as they read it.
    return not all(
        a.dtype.is_object() or _has_same_buffers(a, b) or a.equals(b)
        for a, b in zip(olds, news, strict=True)
    )


def _has_same_buffers(*both: Any) -> bool:
    if not (pa := sys.modules.get("pyarrow")):
        return False
    try:
        columns = [pa.chunked_array(series.to_physical()) for series in both]
    except pa.ArrowException:
        return False
    old, new = (
        [(c.offset, len(c), [b.address for b in buffers_of([c])]) for c in column.chunks]
        for column in columns
    )
    return old == new
