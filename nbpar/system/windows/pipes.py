"""What `multiprocessing`'s objects need of the system."""

from __future__ import annotations

import _winapi
import sys
from collections.abc import Sequence

from nbpar.system.handle import Handle

from . import api
from .channel import Output, duplicate

assert sys.platform == "win32"

#: A handle is copied into one process, and a queue's reader is not known in advance.
PIPES_CARRY_HANDLES = False
NAMES_OUTLIVE_PROCESSES = False
LOOPBACK = ""


def copy_handle(value: int) -> Handle:
    return Handle(duplicate(value, _winapi.GetCurrentProcess(), _winapi.GetCurrentProcess()))


def attach(fd: int, handles: Sequence[Handle]) -> None:
    raise OSError("Windows pipes cannot carry handles")


def collect(fd: int, count: int) -> list[Handle]:
    raise OSError("Windows pipes cannot carry handles")


class WakeupPipe:
    """Wakes a `wait` on ``output`` from another thread."""

    def __init__(self) -> None:
        self.output, self._rope = Output.pair()

    def ring(self) -> None:
        if not self.output.waiting():
            _winapi.WriteFile(self._rope.value, b".")


class Sentinel:
    """``value`` is ready for `multiprocessing.connection.wait` once `set` has been called."""

    def __init__(self) -> None:
        self._event = Handle(api.CreateEvent(None, True, False, None))
        self.value = self._event.value

    def set(self) -> None:
        api.SetEvent(self.value)
