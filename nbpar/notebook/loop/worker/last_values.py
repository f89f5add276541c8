"""A worker keeps its recent temporaries, since only those of the loop's last iteration are sent."""

import sys
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar.notebook.loop.messages import NoValue
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths

_MOST_CHUNKS = 24


@dataclass
class ChunkValues:
    """This is what a worker keeps of one chunk's iterations."""

    start: int
    count: int = 0
    #: These are each iteration's temporaries, end to end.
    values: list[Any] = field(default_factory=list)
    #: These give, by offset, the items that are objects, and the logs if any of them holds one.
    items: dict[int, ObjectPaths] = field(default_factory=dict)
    logs: list[list[Any]] = field(default_factory=list)
    nbytes: int = 0


class LastValue(NamedTuple):
    """This is the last iteration that set a name, or -1, and the value that it set."""

    at: int
    value: Any
    chunk: ChunkValues | None = None


_NEVER = LastValue(-1, NoValue.UNSET)


class RecentValues:
    """This holds the last few chunks, because the loop may end before those that ran ahead."""

    def __init__(self, names: tuple[str, ...], budget: int) -> None:
        self._names, self._budget = names, budget
        self._chunks: deque[ChunkValues] = deque()
        #: Of the dropped chunks, there remain each name's last value, and the ranges they covered.
        self._older: dict[str, LastValue] = {}
        self._dropped: list[range] = []

    def add(self, chunk: ChunkValues) -> None:
        if not chunk.count or not self._names:
            return
        sample = chunk.values[-len(self._names) :] + chunk.logs[-1:]
        chunk.nbytes = chunk.count * objects.rough_size(sample)
        held, budget = self._chunks, self._budget
        held.append(chunk)
        while len(held) > 1 and (len(held) > _MOST_CHUNKS or sum(s.nbytes for s in held) > budget):
            old = held.popleft()
            self._dropped.append(range(old.start, old.start + old.count))
            for name in self._names:
                found = self._last_in(old, name, sys.maxsize)
                if found.at > self._older.get(name, _NEVER).at:
                    self._older[name] = found._replace(chunk=None)

    def _last_in(self, chunk: ChunkValues, name: str, limit: int) -> LastValue:
        at, width = self._names.index(name), len(self._names)
        for offset in range(min(chunk.count - 1, limit - chunk.start), -1, -1):
            if (value := chunk.values[offset * width + at]) is not NoValue.UNSET:
                return LastValue(chunk.start + offset, value, chunk)
        return _NEVER

    def last(self, name: str, limit: int) -> LastValue:
        """Return the name's last value among this worker's iterations up to ``limit``."""
        best = self._older.get(name, _NEVER)
        if name in self._older and best.at > limit:
            ran = [min(limit, r[-1]) for r in self._dropped if r.start <= limit]
            best = LastValue(max(ran, default=-1), NoValue.LOST)
        for chunk in reversed(self._chunks):
            if chunk.start + chunk.count > best.at:
                best = max(best, self._last_in(chunk, name, limit), key=lambda last: last.at)
        return best
