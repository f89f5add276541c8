"""This adapter finds the text of a notebook's cells, which IPython keeps in `linecache`."""

import linecache
from typing import Any


def cell_lines(filename: str) -> list[str] | None:
    """Return the lines of the cell that has this file name, or None if it is not a cell."""
    entry: Any = linecache.cache.get(filename, ())
    if len(entry) != 4:
        return None
    # A cell has no time of modification. IPython 7 gives it one, and lists the cells separately.
    is_cell = entry[1] is None or filename in getattr(linecache, "_ipython_cache", ())
    return entry[2] if is_cell else None
