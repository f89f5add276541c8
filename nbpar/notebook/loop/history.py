"""A worker's recent temporaries. Only those of the loop's last iteration are ever sent."""

from __future__ import annotations

import enum
import itertools
import sys
from collections import deque
from collections.abc import Iterator
from typing import Any

from . import objects

_CHUNKS = 24


class Blank(enum.Enum):
    UNSET = enum.auto()
    DELETED = enum.auto()
    #: The iteration set it, but the value is no longer held or cannot travel.
    LOST = enum.auto()


#: An iteration's temporaries, its item and its tape.
Moment = tuple[list[Any], Any, list[Any]]


def _size(values: list[Any]) -> int:
    total = 0
    for obj in itertools.chain(values, itertools.islice(objects.walk(values, 6), 2000)):
        dense = objects.is_a(obj, "numpy", "ndarray") or objects.is_a(obj, "torch", "Tensor")
        if objects.is_a(obj, "pandas", "DataFrame Series"):
            total += 8 * obj.size
        elif dense:
            total += obj.itemsize * (obj.numel() if hasattr(obj, "numel") else obj.size)
        elif type(obj).__module__ == "builtins":
            total += sys.getsizeof(obj)
    return total


class History:
    """The loop may end before the iterations that ran ahead, so the last few chunks are held."""

    def __init__(self, names: tuple[str, ...], budget: int) -> None:
        self._names, self._budget = names, budget
        self._chunks: deque[tuple[int, list[Moment], int]] = deque()
        #: From the chunks that were let go: each name's last index and value.
        self._older: dict[str, tuple[int, Any]] = {}
        #: And the stretches of iterations that they covered.
        self._dropped: list[range] = []

    def add(self, start: int, moments: list[Moment]) -> None:
        if not moments:
            return
        values, item, tape = moments[-1]
        self._chunks.append((start, moments, len(moments) * _size([*values, item, *tape])))
        while len(self._chunks) > 1 and (
            len(self._chunks) > _CHUNKS or sum(chunk[2] for chunk in self._chunks) > self._budget
        ):
            start, moments, _ = self._chunks.popleft()
            self._dropped.append(range(start, start + len(moments)))
            for at, name in enumerate(self._names):
                found = next(_settings(start, moments, at, sys.maxsize), None)
                if found and found[0] > self._older.get(name, (-1,))[0]:
                    self._older[name] = found[0], found[1][0][at]

    def last(self, name: str, limit: int) -> tuple[int, Any, Moment | None]:
        """The last iteration up to ``limit`` that set the name here, or -1, and the value."""
        at = self._names.index(name)
        best: tuple[int, Any, Moment | None] = -1, Blank.UNSET, None
        if name in self._older:
            index, value = self._older[name]
            if index <= limit:
                best = index, value, None
            else:
                ran = [min(limit, r[-1]) for r in self._dropped if r.start <= limit]
                best = max(ran, default=-1), Blank.LOST, None
        for start, moments, _ in self._chunks:
            found = next(_settings(start, moments, at, limit), None)
            if found and found[0] > best[0]:
                best = found[0], found[1][0][at], found[1]
        return best


def _settings(
    start: int, moments: list[Moment], at: int, limit: int
) -> Iterator[tuple[int, Moment]]:
    for offset in range(min(len(moments) - 1, limit - start), -1, -1):
        if moments[offset][0][at] is not Blank.UNSET:
            yield start + offset, moments[offset]
