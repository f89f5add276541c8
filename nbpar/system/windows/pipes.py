"""This module wakes threads that wait. Pipes cannot carry handles here."""

import _winapi
import sys
from collections.abc import Sequence

from nbpar.system.handle import Handle
from . import api
from .channel import Output

assert sys.platform == "win32"


def attach_handles(fd: int, handles: Sequence[Handle]) -> None:
    raise OSError("Windows pipes cannot carry handles")


def collect_handles(fd: int, count: int) -> list[Handle]:
    raise OSError("Windows pipes cannot carry handles")


def widen_pipe(fd: int) -> None:
    """Do nothing: a Windows pipe keeps the size that it was made with."""


class WakeupPipe:
    """This is a pipe through which another thread wakes a `wait` on ``output``."""

    def __init__(self) -> None:
        self.output, self._writer = Output.pair()

    def wake(self) -> None:
        if not self.output.waiting():
            _winapi.WriteFile(self._writer.value, b".")


class Sentinel:
    """This is a flag whose ``value`` is ready for `multiprocessing.connection.wait` after `set`."""

    def __init__(self) -> None:
        self._event = Handle(api.CreateEvent(None, True, False, None))
        self.value = self._event.value

    def set(self) -> None:
        api.SetEvent(self.value)
