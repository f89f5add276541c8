"""What `multiprocessing`'s objects need of the system."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence

from nbpar.system.handle import Handle

from .channel import Output
from .passing import receive_handles, send_handles

assert sys.platform != "win32"

PIPES_CARRY_HANDLES = True
#: Semaphores and a manager's socket have names, which someone must remove.
NAMES_OUTLIVE_PROCESSES = True
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"


def copy_handle(value: int) -> Handle:
    return Handle.opened(os.dup, value)


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
    try:
        end.setblocking(True)
        yield end
    finally:
        end.detach()


def attach(fd: int, handles: Sequence[Handle]) -> None:
    with _borrowed(fd) as end:
        send_handles(end, handles)


def collect(fd: int, count: int) -> list[Handle]:
    with _borrowed(fd) as end:
        return receive_handles(end, count)


class WakeupPipe:
    """Wakes a `wait` on ``output`` from another thread."""

    def __init__(self) -> None:
        self.output, self._rope = Output.pair()
        os.set_blocking(self._rope.value, False)

    def ring(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._rope.value, b".")


class Sentinel:
    """``value`` is ready for `multiprocessing.connection.wait` once `set` has been called."""

    def __init__(self) -> None:
        self._wakeup = WakeupPipe()
        self.value = self._wakeup.output.fileno()
        self.set = self._wakeup.ring
