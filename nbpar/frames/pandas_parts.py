"""In a worker, these datasets cut rows and groups out of a pandas frame that is in shared memory."""

import bisect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbpar.adapters import pandas_apply_internals
from nbpar.runtime.common.coroutines import completed
from nbpar.runtime.common.tasks import FunctionWrapper
from nbpar.sharing.lists import pack_list
from nbpar.transfer.objects.numpy_nan import marked
from .items import WindowedItems

#: Text is pickled in blocks of this many rows.
_BLOCK_ROWS = 128


def _is_python_text(column: Any) -> bool:
    pandas = sys.modules["pandas"]
    return pandas.api.types.infer_dtype(column, skipna=True) in ("string", "bytes")


class FrameSlices:
    """This gives slices of a frame or a series, with its rows in an optional other ``order``.

    Numbers and Arrow data reach the workers through shared memory by themselves. Columns of Python
    strings, which pandas 2 makes by default, would be copied into every worker. They are kept
    apart, in pickled blocks in shared memory, and a worker unpickles only the rows that it slices.
    """

    def __init__(self, data: Any, order: Any = None) -> None:
        pandas = sys.modules["pandas"]
        self._order, self._is_series = order, False
        self.index = data.index if order is None else data.index.take(order)
        #: This is the data without its text.
        self.shared = data
        self._text_dtypes: dict[int, Any] = {}
        if type(data) in (pandas.DataFrame, pandas.Series):  # A subclass may need all its columns.
            self._take_out_text(data.to_frame() if data.ndim == 1 else data, data.ndim == 1)

    def _take_out_text(self, frame: Any, is_series: bool) -> None:
        texts = {}
        for at, dtype in enumerate(frame.dtypes):
            holds_objects = dtype.name == "object" or getattr(dtype, "storage", "") == "python"
            if holds_objects and _is_python_text(column := frame.iloc[:, at]):
                self._text_dtypes[at], texts[at] = dtype, sys.modules["numpy"].asarray(column)
        if not texts:
            return
        starts = range(0, len(self.index), _BLOCK_ROWS)
        rows = (self._positions(start, start + _BLOCK_ROWS) for start in starts)
        blocks = ([marked(text[block].tolist()) for text in texts.values()] for block in rows)
        self._blocks = pack_list(blocks, "the text")
        self._columns, self._is_series = frame.columns, is_series
        self.shared = frame.copy(deep=False)
        self.shared.columns = range(frame.shape[1])
        for at in texts:
            del self.shared[at]

    def _positions(self, start: int, stop: int) -> Any:
        return slice(start, stop) if self._order is None else self._order[start:stop]

    def rows(self, start: int, stop: int) -> Any:
        rows = self._positions(start, stop)
        part = self.shared.iloc[rows] if self._order is None else self.shared.take(rows)
        if self._text_dtypes:
            part = self._with_text(part, start, stop)
        part.index = self.index[start:stop]
        return part.iloc[:, 0] if self._is_series else part

    def _with_text(self, part: Any, start: int, stop: int) -> Any:
        pandas = sys.modules["pandas"]
        first, skipped = divmod(start, _BLOCK_ROWS)
        blocks = list(self._blocks[first : -(-stop // _BLOCK_ROWS)])
        texts = {}
        for number, (at, dtype) in enumerate(self._text_dtypes.items()):
            values = [value for block in blocks for value in block[number]]
            texts[at] = pandas.Series(values[skipped : skipped + stop - start], dtype=dtype)
        part.index = pandas.RangeIndex(stop - start)
        whole = pandas.concat([part, pandas.DataFrame(texts)], axis=1).sort_index(axis=1)
        whole.columns, whole.attrs = self._columns, self.shared.attrs
        whole.flags.allows_duplicate_labels = self.shared.flags.allows_duplicate_labels
        return whole


class PandasRows(WindowedItems):
    """These are the rows that ``frame.apply(..., axis=1)`` passes."""

    def __init__(self, frame: Any) -> None:
        super().__init__(*frame.shape)
        self.slices = FrameSlices(frame)

    def read(self, start: int, stop: int) -> Iterator[Any]:
        return pandas_apply_internals.rows_of(self.slices.rows(start, stop))

    def batch(self, start: int, stop: int) -> Any:
        return self.slices.rows(start, stop)


@dataclass
class RowFunction(FunctionWrapper):
    """This calls a function on a row, and may be given that very row back.

    pandas refills one Series for all the rows, so such a result must be copied before the next.
    """

    #: This is the index of the last result that was a Series.
    _labels: Any = None

    def __call__(self, row: Any) -> Any:
        result = completed(self.function(row))
        if not isinstance(result, type(row)):
            return result
        result = result.copy(deep=False)
        # Results that have one index object are much faster to send, and for pandas to combine.
        if result.index.inferred_type == "string" and result.index.identical(self._labels):
            result.index = self._labels
        self._labels = result.index
        return result

    def __reduce__(self) -> Any:
        return RowFunction, (self.function,)


class PandasGroups(WindowedItems):
    """These are the groups that a GroupBy's ``apply`` passes, each with its key as its `name`."""

    def __init__(self, data: Any, groups: pandas_apply_internals.Groups) -> None:
        super().__init__(len(groups.keys), data.shape[1] if data.ndim == 2 else 1)
        self.keys, self._starts = groups.keys, groups.starts
        self.slices = FrameSlices(data, groups.order)

    def index_of(self, group: int) -> Any:
        return self.slices.index[self._starts[group] : self._starts[group + 1]]

    def window_stop(self, start: int) -> int:
        last_row = self._starts[start] + self.window_rows
        return max(start + 1, bisect.bisect(self._starts, last_row) - 1)

    def read(self, start: int, stop: int) -> Iterator[Any]:
        first, *ends = self._starts[start : stop + 1].tolist()
        window, begin = self.slices.rows(first, ends[-1]), first
        for key, end in zip(self.keys[start:stop], ends, strict=True):
            yield pandas_apply_internals.group_of(window, slice(begin - first, end - first), key)
            begin = end
