"""pandas objects. Their columns travel as arrays; this keeps copy-on-write working."""

from __future__ import annotations

from typing import Any

from nbpar.transfer.memory import shared_heap

from .base import BasePickler


def _holders(obj: Any) -> list[tuple[Any, str]]:
    """The parts of a frame, series or index that track who else uses their data."""
    if "_references" in vars(obj):
        return [(obj, "_references")]
    return [(block, "refs") for block in getattr(getattr(obj, "_mgr", None), "blocks", ())]


def reduce_frame(pickler: BasePickler, obj: Any) -> Any:
    """Frames that share columns still do after the trip, so pandas must know that they do.

    Otherwise a write to one of them would show in the other.
    """
    trackers = [getattr(holder, name, None) for holder, name in _holders(obj)]
    pickler.keep.append(trackers)
    circles = [t if t is None else pickler.notes.setdefault(("refs", id(t)), []) for t in trackers]
    make, args, *state = obj.__reduce_ex__(5)
    return make, args, (state[0] if state else None, circles), None, None, _link


def _link(obj: Any, both: tuple[Any, list[list[Any] | None]]) -> None:
    state, circles = both
    if state is not None:
        obj.__setstate__(state)
    for (holder, name), circle in zip(_holders(obj), circles, strict=False):
        if circle is None or getattr(holder, name) is None:
            continue
        if not circle:
            circle.append(getattr(holder, name))
            continue
        setattr(holder, name, tracker := circle[0])
        (tracker.add_reference if name == "refs" else tracker.add_index_reference)(holder)


def reduce_arrow_column(pickler: BasePickler, column: Any) -> Any:
    # Arrow hands out new buffer objects each time; the column is what lasts between cells.
    pickler.buffer_owner = column, len(pickler.views)
    data = column.__arrow_array__()
    if not any(
        b and shared_heap.holds(b.address) for chunk in data.chunks for b in chunk.buffers()
    ):
        return NotImplemented
    # pandas would first copy the column out of shared memory, to join its chunks.
    state = {**vars(column), "_cache": {}}
    return object.__new__, (type(column),), state, None, None, _fill_column


def _fill_column(column: Any, state: dict[str, Any]) -> None:
    vars(column).update(state)
