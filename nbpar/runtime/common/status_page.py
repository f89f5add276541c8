"""The status page is a piece of shared memory in which a worker notes what it is doing.

The kernel reads it without sending a message, also after the worker has crashed. That is how an
error can name the item and the line.
"""

import ctypes
import enum
import time

from nbpar import system

#: A file name, a line number and a function name.
Line = tuple[str, int, str]


class Stage(enum.IntEnum):
    """This says what a worker is doing with the current item."""

    IDLE = 0
    LOADING = 1
    RUNNING = 2
    RETURNING = 3


class Alarm(enum.IntEnum):
    """This says why a worker was not allowed to start a process."""

    TOO_MANY = 1
    TOO_DEEP = 2


class _LineRecord:
    """This is a part of the page that holds a line of code, and the item that was running there."""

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


class StatusPage(ctypes.Structure):
    """These are the page's fields. Reading or assigning one touches the shared memory directly."""

    #: The worker writes its `Stage`, its item's index, and whether it is inside an import.
    stage: int
    item: int
    importing: int
    #: The kernel writes that no further item may start, and how many displays it has shown.
    cancelled: int
    displays_shown: int
    #: The kernel sets this when a chunk brings the definitions, and the worker clears it once it
    #: has loaded them.
    is_loading: int
    #: The worker, or a fork of it, writes an `Alarm`.
    alarm: int
    #: The worker writes the bytes that torch holds on GPUs.
    gpu_memory: int
    #: The worker writes the number of threads that one of its libraries is fixed at, or 0.
    fixed_threads: int
    #: The worker counts how often it has noted its line. Compiled code can keep it from doing so.
    samples: int
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "stage",
            "item",
            "importing",
            "cancelled",
            "displays_shown",
            "is_loading",
            "alarm",
            "gpu_memory",
            "fixed_threads",
            "samples",
        )
    )

    #: Where the worker was last seen, and where it last asked to start a process.
    seen: _LineRecord
    started: _LineRecord
    #: For a copy of a remote worker's page, that worker's clock when the copy was made.
    copied_at: float | None = None

    @classmethod
    def over(cls, page: memoryview) -> "StatusPage":
        """Return the status that is stored in ``page``."""
        status = cls.from_buffer(page, system.PAGE_RESERVED)
        end, middle = system.PAGE_RESERVED + ctypes.sizeof(cls), len(page) // 2
        status.seen, status.started = _LineRecord(page[end:middle]), _LineRecord(page[middle:])
        return status

    def now(self) -> float:
        """Return the time in seconds at the moment that the fields describe."""
        return time.monotonic() if self.copied_at is None else self.copied_at

    def line(self) -> Line | None:
        """Return where the current item was refused a process, or else where it was last seen."""
        item = self.item
        return (self.started.read(item) if self.alarm else None) or self.seen.read(item)
