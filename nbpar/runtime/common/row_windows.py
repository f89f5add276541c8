"""This module sends a very large array whose rows are a map's items, a chunk's rows at a time.

Copying all of it first would keep the workers waiting, and would double its memory. So the task has a
`RowWindow` in the array's place, and each chunk brings the rows that the window shows.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nbpar.transfer.code.variables import Variable
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.segment_cache import SegmentCache
from nbpar.transfer.objects.type_checks import has_plain_dtype, is_dense, loaded_classes
from .batches import SlicedDataset
from .state import STATE

#: An array is sent in this way from this size on, if none of its rows is larger than this.
_LARGE, _LARGEST_ROW = 256 << 20, 16 << 20


def is_worth_a_window(data: Any, cache: SegmentCache) -> bool:
    """Return whether a dataset is a very large array or tensor that is not yet in shared memory."""
    if type(data) in loaded_classes("numpy", "ndarray"):
        owner = data if data.base is None else data.base
        is_own = type(owner) is type(data) and owner.flags.owndata
        is_simple = is_own and has_plain_dtype(data) and data.flags.c_contiguous
    elif type(data) in loaded_classes("torch", "Tensor") and data.is_cpu and is_dense(data):
        owner = sys.modules["torch"].Tensor.untyped_storage(data)
        is_shared = owner.is_shared() or shared_heap.holds(owner.data_ptr())
        is_simple = data.is_contiguous() and not (data.requires_grad or is_shared)
    else:
        return False
    is_large = _LARGE <= data.nbytes <= _LARGEST_ROW * len(data)
    return bool(is_simple and is_large and not cache.has_copy_of(owner))


@dataclass
class RowWindow(SlicedDataset):
    """This stands for the map's input at ``position``, of which it has the current chunk's rows."""

    position: int

    def __getitem__(self, index: int | slice) -> Any:
        start, rows = STATE.run.rows[self.position]
        if isinstance(index, slice):
            return rows[index.start - start : index.stop - start]
        return rows[index - start]


@dataclass
class WithRows:
    """This arrives as a chunk's ``items``, and fills the windows with their rows."""

    items: Sequence[Any]
    start: int
    #: By position, these are the name and the value of each input that has a window.
    arrays: Mapping[int, tuple[str, Any]]

    def __reduce__(self) -> Any:
        part = slice(self.start, self.start + len(self.items))
        rows = {at: Variable(n, data[part], watched=False) for at, (n, data) in self.arrays.items()}
        return _fill_windows, (self.items, self.start, rows)


def _fill_windows(items: Sequence[Any], start: int, rows: dict[int, Any]) -> Sequence[Any]:
    STATE.run.rows = {position: (start, part) for position, part in rows.items()}
    return items
