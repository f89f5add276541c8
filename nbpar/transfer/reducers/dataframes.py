"""These reducers keep what pandas' own pickles lose. The columns themselves travel as arrays."""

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
    parts = state[0] if state else None, groups, _added_attributes(pickler, obj)
    return make, args, parts, None, None, _fill_frame


def _added_attributes(pickler: BasePickler, obj: Any) -> dict[str, Any]:
    """Return what the user has set, as in ``frame.name = "north"``, which pandas leaves out.

    A name that the class has too is a cached accessor. What cannot be pickled is left out, since
    the code may not need it.
    """
    return {
        name: value
        for name, value in vars(obj).items()
        if name[:1] != "_" and not hasattr(type(obj), name) and pickler.can_pickle(value)
    }


def _fill_frame(obj: Any, parts: tuple[Any, Any, dict[str, Any]]) -> None:
    state, groups, added = parts
    link_trackers(obj, (state, groups))
    vars(obj).update(added)


def reduce_arrow_column(pickler: BasePickler, column: Any) -> Any:
    # Arrow hands out new buffer objects each time; the column is what lasts between cells.
    pickler.buffer_owner = column, len(pickler.views)
    buffers = (b for chunk in column.__arrow_array__().chunks for b in chunk.buffers())
    if not any(buffer and shared_heap.holds(buffer.address) for buffer in buffers):
        return NotImplemented
    # pandas would first copy the column out of shared memory, to join its chunks.
    return reduce_in_chunks(column)
