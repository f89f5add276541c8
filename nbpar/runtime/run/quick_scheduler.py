"""This is the scheduling policy for a short map, which may be over before a second worker has woken.

Giving a worker its first item costs a few tenths of a millisecond. So if the same function's items
took next to no time in its last map, all the items go to one worker, in a chunk with a very short
time limit. If that guess is wrong, the items behind the slow one go to the other workers after a few
milliseconds, as they do in any map.
"""

import statistics
from collections.abc import Hashable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .chunk import Chunk
from .events import Reply
from .feed import Feed
from .item_scheduler import ItemScheduler
from .worker_handle import Phase

#: A map is short if it has at most this many items, and quick if they take at most this long.
_MOST_ITEMS, _QUICK_SECONDS = 256, 0.002
_FUNCTIONS_KEPT = 100
#: By a function's code, the seconds that an item took in its last short map.
_item_seconds: dict[Hashable, float] = {}


def key_for(function: Any, feed: Feed) -> Hashable | None:
    """Return what a short map's function is remembered by, or None for any other map."""
    if (feed.length or 0) > _MOST_ITEMS or not feed.has_only_small_items():
        return None
    if type(function) is BuiltinFunctionType and type(function.__self__) is ModuleType:
        return function
    return function.__code__ if type(function) is FunctionType else None


class QuickScheduler(ItemScheduler):
    """This times a short map's items, and gives them all to one worker if they were quick before."""

    def __init__(self, feed: Feed, key: Hashable, **options: Any) -> None:
        super().__init__(feed, **options)
        self._key, self._seconds = key, list[float]()
        expected = _item_seconds.pop(key, 1.0) * (feed.length or 0)
        self._is_quick = expected < _QUICK_SECONDS
        self._whole: Chunk | None = None

    @property
    def poll_seconds(self) -> float:
        is_waiting = self._whole and any(h.chunk is self._whole for h in self._workers.handles)
        return _QUICK_SECONDS if is_waiting else super().poll_seconds

    def dispatch(self) -> None:
        if self._is_quick and self._workers.begins_with_chunks:
            self._is_quick = False
            self._whole = self.feed.take(_MOST_ITEMS, self._workers.sender)
            assert self._whole
            self._send(self._workers.having(Phase.IDLE)[0], self._whole, _QUICK_SECONDS, last=True)
        super().dispatch()

    def _take_results(self, reply: Reply, chunk: Chunk) -> None:
        super()._take_results(reply, chunk)
        if (outcome := reply.message.body).done:
            self._seconds.append(outcome.call_seconds / outcome.done)
        if self.done == self.feed.length and not self.failed:
            # A worker that has lost its CPU for a moment must not spoil the estimate.
            _item_seconds[self._key] = statistics.median_low(self._seconds)
            if len(_item_seconds) > _FUNCTIONS_KEPT:
                _item_seconds.pop(next(iter(_item_seconds)), None)
