"""A frame's `apply` in a `--loop` cell is run as a comprehension that calls this function."""

from collections.abc import Callable
from typing import Any


def call_on(function: Callable[[Any], Any], _held: Any, item: Any, _data: Any) -> Any:
    """Return ``function(item)``.

    The function and the item hide the user's function and frame, so those are passed as well. That
    lets the analysis see what the function uses, and a worker see whether the frame has changed.
    """
    return function(item)
