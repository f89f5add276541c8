"""These reducers keep pandas' copy-on-write working. The columns themselves travel as arrays."""

from typing import Any

from nbpar.transfer.memory import shared_heap

from .base import BasePickler


def _holders(obj: Any) -> list[tuple[Any, str]]:
    """Return the parts of a frame, series or index that track who else uses their data."""
    if "_references" in vars(obj):
        return [(obj, "_references")]
    return [(block, "refs") for block in getattr(getattr(obj, "_mgr", None), "blocks", ())]


def reduce_frame(pickler: BasePickler, obj: Any) -> Any:
    """Reduce a frame so that pandas still knows, on arrival, which frames share its columns.

    Otherwise a write to one of them would show in the others.
    """
    trackers = [getattr(holder, name, None) for holder, name in _holders(obj)]
    pickler.keep.append(trackers)
    groups = [t if t is None else pickler.notes.setdefault(("refs", id(t)), []) for t in trackers]
    make, args, *state = obj.__reduce_ex__(5)
    return make, args, (state[0] if state else None, groups), None, None, _link


def _link(obj: Any, both: tuple[Any, list[list[Any] | None]]) -> None:
    state, groups = both
    if state is not None:
        obj.__setstate__(state)
    for (holder, name), group in zip(_holders(obj), groups, strict=False):
        if group is None or getattr(holder, name) is None:
            continue
        if not group:
            group.append(getattr(holder, name))
            continue
        setattr(holder, name, tracker := group[0])
        (tracker.add_reference if name == "refs" else tracker.add_index_reference)(holder)


def reduce_arrow_column(pickler: BasePickler, column: Any) -> Any:
    # Arrow hands out new buffer objects each time; the column is what lasts between cells.
    pickler.buffer_owner = column, len(pickler.views)
    buffers = (b for chunk in column.__arrow_array__().chunks for b in chunk.buffers())
    if not any(buffer and shared_heap.holds(buffer.address) for buffer in buffers):
        return NotImplemented
    # pandas would first copy the column out of shared memory, to join its chunks.
    state = {**vars(column), "_cache": {}}
    return object.__new__, (type(column),), state, None, None, _fill_column


def _fill_column(column: Any, state: dict[str, Any]) -> None:
    vars(column).update(state)
