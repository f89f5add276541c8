"""This module finds a chunk's slowest items, at no cost to quick ones.

A worker looks at the clock before each item anyway, for the chunk's time limit. It tells the timer
only once half a millisecond has passed. So an item's time is exact if the item before it was slow
too, and otherwise at most that much too long.
"""

import heapq
import time

from nbpar.runtime.common.state import STATE

STEP_SECONDS = 0.0005
#: An item counts as slow from this many seconds on, and a chunk reports this many of those.
_SLOW_SECONDS, _REPORTED = 0.002, 5


class ItemTimer:
    """This times one chunk's items. The time of imports is left out."""

    def __init__(self) -> None:
        self._slow: list[tuple[float, int]] = []
        self._since = time.perf_counter() - STATE.import_seconds

    def finished(self, index: int) -> float:
        """Note that the item at this index has just finished, and return the time."""
        now = time.perf_counter()
        since, self._since = self._since, now - STATE.import_seconds
        if self._since - since >= _SLOW_SECONDS:
            self._slow.append((self._since - since, index))
        return now

    def slowest(self) -> list[tuple[float, int]]:
        """Return the seconds and the index of each of the slowest items."""
        return self._slow if len(self._slow) <= _REPORTED else heapq.nlargest(_REPORTED, self._slow)
