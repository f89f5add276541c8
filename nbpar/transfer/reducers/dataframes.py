"""These reducers keep pandas' copy-on-write working. The columns themselves travel as arrays."""

from typing import Any

from nbpar.adapters.pandas_internals import link_trackers, reduce_in_chunks, tracker_holders
from nbpar.transfer.memory import shared_heap
from .base import BasePickler


def reduce_frame(pickler: BasePickler, obj: Any) -> Any:
    """Reduce a frame so that pandas still knows, on arrival, which frames share its columns.

    Otherwise a write to one of them would show in the others.
    """
    trackers = [getattr(holder, name, None) for holder, name in tracker_holders(obj)]
    pickler.keep.append(trackers)
    groups = [t if t is None else pickler.notes.setdefault(("refs", id(t)), []) for t in trackers]
    make, args, *state = obj.__reduce_ex__(5)
    return make, args, (state[0] if state else None, groups), None, None, link_trackers


def reduce_arrow_column(pickler: BasePickler, column: Any) -> Any:
    # Arrow hands out new buffer objects each time; the column is what lasts between cells.
    pickler.buffer_owner = column, len(pickler.views)
    buffers = (b for chunk in column.__arrow_array__().chunks for b in chunk.buffers())
    if not any(buffer and shared_heap.holds(buffer.address) for buffer in buffers):
        return NotImplemented
    # pandas would first copy the column out of shared memory, to join its chunks.
    return reduce_in_chunks(column)
