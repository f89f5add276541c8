"""This adapter reaches the blocks in which pandas keeps a frame's data."""

from typing import Any


def tracker_holders(obj: Any) -> list[tuple[Any, str]]:
    """Return the parts of a frame, series or index that track who else uses their data."""
    if "_references" in vars(obj):
        return [(obj, "_references")]
    return [(block, "refs") for block in getattr(getattr(obj, "_mgr", None), "blocks", ())]


def link_trackers(obj: Any, both: tuple[Any, list[list[Any] | None]]) -> None:
    """Set a frame's state, and make the parts that are in one group use the same tracker."""
    state, groups = both
    if state is not None:
        obj.__setstate__(state)
    for (holder, name), group in zip(tracker_holders(obj), groups, strict=False):
        if group is None or getattr(holder, name) is None:
            continue
        if not group:
            group.append(getattr(holder, name))
            continue
        setattr(holder, name, tracker := group[0])
        (tracker.add_reference if name == "refs" else tracker.add_index_reference)(holder)


def overwrite(frame: Any, values: Any) -> None:
    frame._update_inplace(values)


def reduce_with_data(column: Any, chunked: Any) -> Any:
    """Reduce an Arrow column, with ``chunked`` in the place of its own chunked array."""
    own = column.__arrow_array__()
    state = {name: chunked if value is own else value for name, value in vars(column).items()}
    return _rebuild_column, (type(column), {**state, "_cache": {}})


def _rebuild_column(kind: type, state: dict[str, Any]) -> Any:
    column: Any = object.__new__(kind)
    vars(column).update(state)
    return column
