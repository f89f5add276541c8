"""These reducers send Arrow data as its buffers, which workers then read in place.

pyarrow's own pickles hand over each buffer out of band, so it lands in a segment like an array's
bytes. The reducers add two things. A small slice is sent without the rest of its column
(`memory.arrow_slices`). And the buffers get an *owner*, by which the segment cache finds them in a
later run: Arrow makes a new Python object for a buffer or a column each time that it is asked, so
the owner is the outermost object, which the user holds. The cache compares the bytes before it
reuses them, so nothing depends on an address, or on Arrow's data never changing.

pandas' Arrow columns (`dataframes`) and polars' columns (`polars_frames`) travel as chunked arrays.
"""

import sys
from collections.abc import Callable
from typing import Any

from nbpar.transfer.code.variables import nothing
from nbpar.transfer.memory import arrow_slices
from .base import BasePickler


class _EndOfOwner:
    """This is a marker that is pickled after the last buffer of an owner."""

    def __init__(self, pickler: BasePickler) -> None:
        self._pickler = pickler

    def __reduce__(self) -> Any:
        self._pickler.buffer_owner = None
        return nothing, ()


class _Chunk:
    """This arrives as an array. It keeps a column's chunk from being trimmed again by itself."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return self._array.__reduce__()


def with_owner(pickler: BasePickler, owner: object, make: Callable[..., Any], args: Any) -> Any:
    """Return the reduction ``make(*args)``, whose buffers are ``owner``'s unless they have one."""
    if pickler.buffer_owner:
        return make, args
    pickler.buffer_owner = owner, len(pickler.views)
    return _call, (make, args, _EndOfOwner(pickler))


def _call(make: Callable[..., Any], args: Any, _: None) -> Any:
    return make(*args)


def _to_send(pickler: BasePickler, chunks: list[Any]) -> list[Any]:
    return arrow_slices.trimmed(chunks, remote=pickler.remote) if pickler.sends else chunks


def reduce_array(pickler: BasePickler, array: Any) -> Any:
    return with_owner(pickler, array, *_to_send(pickler, [array])[0].__reduce__())


def reduce_column(pickler: BasePickler, column: Any) -> Any:
    args = list(map(_Chunk, _to_send(pickler, column.chunks))), column.type
    return with_owner(pickler, column, sys.modules["pyarrow"].chunked_array, args)


def reduce_table(pickler: BasePickler, table: Any) -> Any:
    """Reduce a table or a record batch."""
    return with_owner(pickler, table, *table.__reduce__())


def reduce_dataset_table(_: BasePickler, table: Any) -> Any:
    """Reduce a Hugging Face table without its batches, which are slices that it makes again."""
    return type(table), (table.table,)
