"""The page that a worker shares with the notebook. It can be read after a crash."""

from __future__ import annotations

from .. import system

#: Written by the worker: what it is doing, and whether that is an import.
STAGE, ITEM, IMPORTING = 0, 1, 2
#: Written by the notebook: start no further item; how many displays it has shown.
CANCEL, SHOWN = 3, 4
_LINE_ITEM, _LINE_SIZE = 5, 6
_FIELDS = 16

#: File, line number and function.
Line = tuple[str, int, str]


class Slot:
    def __init__(self, page: memoryview) -> None:
        end = system.PAGE_RESERVED + 8 * _FIELDS
        self.fields = page[system.PAGE_RESERVED : end].cast("q")
        self._text = page[end:]

    def note_line(self, item: int, line: Line | None) -> None:
        self.fields[_LINE_SIZE] = 0
        if line:
            data = "\0".join(map(str, line)).encode(errors="replace")[: len(self._text)]
            self._text[: len(data)] = data
            self.fields[_LINE_ITEM] = item
            self.fields[_LINE_SIZE] = len(data)

    def line(self) -> Line | None:
        """Where the worker was last seen during its current item."""
        parts = bytes(self._text[: self.fields[_LINE_SIZE]]).decode(errors="replace").split("\0")
        if len(parts) != 3 or not parts[1].isdecimal():
            return None
        current = self.fields[_LINE_ITEM] == self.fields[ITEM]
        return (parts[0], int(parts[1]), parts[2]) if current else None
