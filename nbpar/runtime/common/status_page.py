"""The page that a worker shares with the notebook. It can be read after a crash."""

from __future__ import annotations

import time

from nbpar import system

#: Written by the worker: what it is doing, and whether that is an import.
STAGE, ITEM, IMPORTING = 0, 1, 2
#: Written by the notebook: start no further item; how many displays it has shown.
CANCEL, SHOWN = 3, 4
#: Written by the worker or a fork of it: a process was refused, for the count or the depth.
ALARM = 5
TOO_MANY, TOO_DEEP = 1, 2
_FIELDS = 16

#: File, line number and function.
Line = tuple[str, int, str]


class _Note:
    """A line of code, and the item that was running."""

    def __init__(self, memory: memoryview) -> None:
        self._head, self._text = memory[:16].cast("q"), memory[16:]

    def write(self, item: int, line: Line | None) -> None:
        if line and line == self.read(item):
            return  # Rewriting it would blank it for a moment.
        self._head[1] = 0
        if line:
            data = "\0".join(map(str, line)).encode(errors="replace")[: len(self._text)]
            self._text[: len(data)] = data
            self._head[0], self._head[1] = item, len(data)

    def read(self, item: int) -> Line | None:
        parts = bytes(self._text[: self._head[1]]).decode(errors="replace").split("\0")
        if self._head[0] != item or len(parts) != 3 or not parts[1].isdecimal():
            return None
        return parts[0], int(parts[1]), parts[2]


class StatusPage:
    def __init__(self, page: memoryview) -> None:
        end, middle = system.PAGE_RESERVED + 8 * _FIELDS, len(page) // 2
        self.fields = page[system.PAGE_RESERVED : end].cast("q")
        self.seen = _Note(page[end:middle])
        self.refused = _Note(page[middle:])

    def now(self) -> float:
        """A clock in seconds, at the moment that the fields describe."""
        return time.monotonic()

    def line(self) -> Line | None:
        """Where the worker was refused a process, or else last seen, during its current item."""
        item = self.fields[ITEM]
        return (self.refused.read(item) if self.fields[ALARM] else None) or self.seen.read(item)
