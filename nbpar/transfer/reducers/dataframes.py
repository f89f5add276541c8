"""These reducers keep what pandas' own pickles lose. The columns themselves travel as arrays."""

import sys
from typing import Any

from nbpar.adapters.pandas_internals import link_trackers, reduce_with_data, tracker_holders
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.memory.arrow_slices import buffers_of
from . import arrow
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
    """Reduce a column to its chunked array, which pandas' own pickle would copy each time."""
    if (
        type(column).__getstate__
        is not sys.modules["pandas.arrays"].ArrowExtensionArray.__getstate__
    ):
        return NotImplemented
    chunked = column.__arrow_array__()  # Copies of the frame have this same object.
    if (key := ("joined", id(chunked))) not in pickler.notes:
        pickler.notes[key] = chunked, _joined(chunked) if pickler.sends else chunked
    return arrow.with_owner(pickler, chunked, *reduce_with_data(column, pickler.notes[key][1]))


def _joined(chunked: Any) -> Any:
    """Return a column in one chunk, or Arrow would join them in each worker that picks rows."""
    pa = sys.modules["pyarrow"]
    if chunked.num_chunks < 2 or any(
        shared_heap.holds(buffer.address) for buffer in buffers_of(chunked.chunks)
    ):
        return chunked
    try:
        return pa.chunked_array([chunked.combine_chunks()])
    except pa.ArrowException:  # One chunk of `pa.string()` holds at most 2 GiB.
        return chunked
