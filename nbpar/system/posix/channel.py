"""This module carries messages and descriptors over a socket pair, and reads children's output."""

from __future__ import annotations

import os
import select
import socket
import struct
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from nbpar.system.handle import Handle
from .passing import receive_handles, send_handles

assert sys.platform != "win32"

_HEADER = struct.Struct("QI")
_MAX_CALL = 1 << 30  # macOS refuses to send or receive 2 GiB in one call.


class Channel:
    """This is one end of a two-way link. If the other has closed, it raises ``EOFError``."""

    def __init__(self, handle: Handle) -> None:
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, handle.detach())
        self._socket.setblocking(True)  # This overrides socket.setdefaulttimeout.
        self._socket.set_inheritable(False)

    @classmethod
    def pair(cls) -> tuple[Channel, Handle]:
        """Return our end, and the end to hand to a child."""
        ours, theirs = socket.socketpair()
        theirs.setblocking(True)
        return cls(Handle(ours.detach())), Handle(theirs.detach())

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        message = memoryview(_HEADER.pack(len(data), len(handles)) + data)
        try:
            for at in range(0, len(message), _MAX_CALL):
                self._socket.sendall(message[at : at + _MAX_CALL])
            send_handles(self._socket, handles)
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> tuple[bytearray, list[Handle]]:
        try:
            size, count = _HEADER.unpack(self._read(_HEADER.size))
            return self._read(size), receive_handles(self._socket, count)
        except ConnectionError:
            raise EOFError from None

    def _read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            got = self._socket.recv_into(rest, min(len(rest), _MAX_CALL))
            if not got:
                raise EOFError
            rest = rest[got:]
        return data

    def close(self) -> None:
        self._socket.close()


class Output:
    """This is the reading end of a child's standard output or error."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        os.set_blocking(handle.value, False)

    @classmethod
    def pair(cls) -> tuple[Output, Handle]:
        ours, theirs = os.pipe()
        return cls(Handle(ours)), Handle(theirs)

    def fileno(self) -> int:
        return self._handle.value

    def read(self) -> bytes:
        """Return what has been written so far, without waiting."""
        if self._handle.value < 0:
            return b""
        try:
            data = os.read(self._handle.value, 1 << 16)
        except BlockingIOError:
            return b""
        if not data:
            self.close()  # Otherwise `wait` would report it for ever.
        return data

    def close(self) -> None:
        self._handle.close()


Source = TypeVar("Source", bound=Channel | Output)


def waiter(sources: Iterable[Source]) -> Callable[[float], list[Source]]:
    """Return a function that does as `wait` does, for waiting on the same sources many times."""
    poller = select.poll()
    by_fd = {fd: source for source in sources if (fd := source.fileno()) >= 0}
    for fd in by_fd:
        poller.register(fd, select.POLLIN)

    def wait(timeout: float) -> list[Source]:
        ready = []
        for fd, _ in poller.poll(max(0.0, timeout) * 1000):
            if by_fd[fd].fileno() == fd:
                ready.append(by_fd[fd])
            else:  # It has been closed since, and its number may be another file's by now.
                poller.unregister(fd)
        return ready

    return wait


def wait(sources: Iterable[Source], timeout: float) -> list[Source]:
    """Return the sources that have something to read, after at most ``timeout`` seconds."""
    return waiter(sources)(timeout)
