"""This module takes rows from the tables of several libraries, as a table of the same type."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .type_checks import is_arrow, is_instance, is_polars, is_xarray


class Rows(NamedTuple):
    """These are a table's rows. The functions take row numbers, and a range copies the least."""

    length: int
    #: This returns a table of those rows.
    take: Callable[[Sequence[int]], Any]
    #: This returns values that tell those rows apart, a column at a time. It runs no user's code.
    columns: Callable[[Sequence[int]], Iterable[list[Any]]]


def rows_of(table: Any) -> Rows | None:
    """Return the rows of a table, or None if it is not one."""
    if is_instance(table, "pandas", "DataFrame", "Series"):
        index = table.index
        return Rows(len(table), lambda at: table.iloc[_key(at)], lambda at: [list(index[_key(at)])])
    if is_polars(table):
        return _polars_rows(table)
    if is_arrow(table):
        return _arrow_rows(table)
    if is_xarray(table):
        return _xarray_rows(table)
    if is_instance(table, "datasets", "Dataset"):
        return _dataset_rows(table)
    if (sparse := sys.modules.get("scipy.sparse")) and sparse.issparse(table):
        return _sparse_rows(table)
    return None


def _key(at: Sequence[int]) -> Any:
    return slice(at.start, at.stop, at.step) if isinstance(at, range) else at


def _polars_rows(table: Any) -> Rows:
    def take(at: Sequence[int]) -> Any:
        # To a frame, an empty list would mean no columns.
        return table[_key(at)] if at else table.clear()

    def columns(at: Sequence[int]) -> Iterable[list[Any]]:
        frame = take(at).to_frame() if is_instance(table, "polars", "Series") else take(at)
        return (column.to_list() for column in frame if not column.dtype.is_nested())

    return Rows(len(table), take, columns)


def _arrow_rows(table: Any) -> Rows:
    pa = sys.modules["pyarrow"]

    def take(at: Sequence[int]) -> Any:
        if isinstance(at, range) and at.step == 1:
            return table.slice(at.start, len(at))
        try:
            return table.take(pa.array(at, pa.int64()))
        except pa.ArrowNotImplementedError as error:
            remedy = "Cast that column first, such as string_view to large_string."
            raise TypeError(f"pyarrow cannot reorder these rows: {error}. {remedy}") from None

    def columns(at: Sequence[int]) -> Iterable[list[Any]]:
        # `take` would first join all of a column's chunks.
        flat = (c for c in getattr(table, "columns", [table]) if not c.type.num_fields)
        return ([str(column[row]) for row in at] for column in flat)

    return Rows(len(table), take, columns)


def _dataset_rows(dataset: Any) -> Rows:
    def take(at: Sequence[int]) -> Any:
        # Otherwise each rank would write its row numbers to a file in the dataset's folder.
        return dataset.select(at or [], keep_in_memory=True)

    def columns(at: Sequence[int]) -> Iterable[list[Any]]:
        sample = dataset.with_format("arrow")[list(at)]
        return _arrow_rows(sample).columns(range(len(at)))

    return Rows(len(dataset), take, columns)


def _xarray_rows(data: Any) -> Rows:
    """Cut along the first dimension. In a dataset, that is of the variable that has the most."""
    variables = data.data_vars.values() if is_instance(data, "xarray", "Dataset") else []
    if not (dims := max((v.dims for v in variables), key=len, default=()) or tuple(data.dims)):
        raise TypeError(f"This {type(data).__name__} has no dimension to cut along.")
    index = getattr(data, "indexes", {}).get(dim := dims[0])
    return Rows(
        data.sizes[dim],
        lambda at: data.isel({dim: _key(at)}),
        lambda at: [] if index is None else [list(index[_key(at)])],
    )


def _sparse_rows(matrix: Any) -> Rows:
    # The other formats cannot be indexed, or only slowly. CSR has at most two dimensions.
    indexed = matrix if matrix.format in ("csc", "lil") or matrix.ndim > 2 else matrix.tocsr()

    def take(at: Sequence[int]) -> Any:
        return indexed[_key(at or range(0))]

    def columns(at: Sequence[int]) -> Iterable[list[Any]]:
        entries = take(at).tocoo()
        return [sorted(entries.col.tolist()) + sorted(entries.row.tolist())]

    return Rows(matrix.shape[0], lambda at: take(at).asformat(matrix.format), columns)
