"""This module passes handles over `multiprocessing`'s pipes, and wakes threads that wait."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence

from nbpar.system.handle import Handle
from .channel import Output
from .passing import receive_handles, send_handles

assert sys.platform != "win32"


@contextlib.contextmanager
def _borrowed(fd: int) -> Iterator[socket.socket]:
    end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, fd)
    try:
        end.setblocking(True)
        yield end
    finally:
        end.detach()


def attach_handles(fd: int, handles: Sequence[Handle]) -> None:
    with _borrowed(fd) as end:
        send_handles(end, handles)


def collect_handles(fd: int, count: int) -> list[Handle]:
    with _borrowed(fd) as end:
        return receive_handles(end, count)


def widen_pipe(fd: int) -> None:
    """Let one end of a two-way pipe hold more. On macOS it starts with room for only 8 KiB."""
    with _borrowed(fd) as end, contextlib.suppress(OSError):  # The system may allow less.
        for buffer in (socket.SO_SNDBUF, socket.SO_RCVBUF):
            end.setsockopt(socket.SOL_SOCKET, buffer, 1 << 20)


class WakeupPipe:
    """This is a pipe through which another thread wakes a `wait` on ``output``."""

    def __init__(self) -> None:
        self.output, self._writer = Output.pair()
        os.set_blocking(self._writer.value, False)

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._writer.value, b".")


class Sentinel:
    """This is a flag whose ``value`` is ready for `multiprocessing.connection.wait` after `set`."""

    def __init__(self) -> None:
        self._wakeup = WakeupPipe()
        self.value = self._wakeup.output.fileno()
        self.set = self._wakeup.wake
