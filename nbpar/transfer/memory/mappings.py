"""This module counts the private mappings that received data and stored records live in.

Linux allows a process about 65,000 mappings. Well before that, data is copied out instead.
"""

import weakref
from typing import Any

from . import shared_heap

_LIMIT = 30_000
_mappings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_received: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def count_mapping(view: memoryview) -> memoryview:
    """Count the mapping behind ``view`` for as long as it lives, and return ``view``."""
    _mappings[id(view.obj)] = view.obj
    return view


def may_map() -> bool:
    return len(_mappings) < _LIMIT


def live_mappings() -> int:
    """Return how many mappings are alive, with the shared heap's blocks from other processes."""
    return len(_mappings) + shared_heap.borrowed()


def count_received(view: memoryview) -> memoryview:
    """Count a received segment's mapping, which keeps all of that segment in memory."""
    _received[id(view.obj)] = view.obj
    return count_mapping(view)


def received_bytes() -> int:
    """Return the size of the received segments that are still mapped. Any thread may call this."""
    return sum(len(reference() or ()) for reference in _received.valuerefs())
