"""This module carries messages and handles over a pipe, and reads children's output."""

from __future__ import annotations

import _winapi
import array
import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from multiprocessing import connection
from typing import Any, TypeVar

from nbpar.system.handle import Handle

assert sys.platform == "win32"

_POLL = 0.005  # Anonymous pipes cannot be waited on.
_END = b"."  # Every other message is longer.


def copy_between(handle: int, source: int, target: int, *, move: bool = False) -> int:
    options = _winapi.DUPLICATE_SAME_ACCESS | (_winapi.DUPLICATE_CLOSE_SOURCE if move else 0)
    return _winapi.DuplicateHandle(source, handle, target, 0, False, options)


class Channel:
    """This is one end of a two-way link, on which every handle that is sent belongs to the child.

    The kernel, which holds the child's process as ``peer``, copies the handles in and out. For
    the kernel, the link ends when the child does. The pipe alone may stay open for longer, because a
    process that was started while the child was starting can inherit it.
    """

    def __init__(self, pipe: Any, peer: Handle | None = None) -> None:
        self.pipe = pipe
        self.peer = peer

    def send(self, data: bytes, handles: Sequence[Handle] = ()) -> None:
        me = _winapi.GetCurrentProcess()
        target = self.peer.value if self.peer else me
        try:
            values = [copy_between(handle.value, me, target) for handle in handles]
            self.pipe.send_bytes(array.array("q", [len(values), *values]).tobytes() + data)
        except (ConnectionError, PermissionError):
            raise EOFError from None

    def receive(self) -> tuple[bytearray, list[Handle]]:
        try:
            if self._has_peer_ended() and not self.pipe.poll():
                raise EOFError
            if (data := self.pipe.recv_bytes()) == _END:
                raise EOFError
            end = 8 + 8 * array.array("q", data[:8])[0]
            values = list(array.array("q", data[8:end]))
            if self.peer:
                me = _winapi.GetCurrentProcess()
                values = [copy_between(value, self.peer.value, me, move=True) for value in values]
        except (ConnectionError, PermissionError):
            raise EOFError from None
        return bytearray(memoryview(data)[end:]), [Handle(value) for value in values]

    def _has_peer_ended(self) -> bool:
        return bool(self.peer and connection.wait([self.peer.value], 0))

    def send_end(self) -> None:
        """Make the other side raise ``EOFError``. Unlike `close`, any thread may call this."""
        with contextlib.suppress(OSError):
            self.pipe.send_bytes(_END)

    def close(self) -> None:
        self.pipe.close()


class Output:
    """This is the reading end of a child's standard output or error."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @classmethod
    def pair(cls) -> tuple[Output, Handle]:
        ours, theirs = _winapi.CreatePipe(None, 1 << 16)
        return cls(Handle(ours)), Handle(theirs)

    def waiting(self) -> int:
        if self._handle.value >= 0:
            with contextlib.suppress(BrokenPipeError):
                return int(_winapi.PeekNamedPipe(self._handle.value)[0])
        return 0

    def read(self) -> bytes:
        size = self.waiting()
        return _winapi.ReadFile(self._handle.value, size)[0] if size else b""

    def close(self) -> None:
        self._handle.close()


Source = TypeVar("Source", bound=Channel | Output)


def waiter(sources: Iterable[Source]) -> Callable[[float], list[Source]]:
    return functools.partial(wait, list(sources))


def wait(sources: Iterable[Source], timeout: float) -> list[Source]:
    sources = list(sources)
    channels: dict[Any, Source] = {}  # Each is found by its pipe, and by its peer's process.
    for source in sources:
        if isinstance(source, Channel) and not source.pipe.closed:
            channels[source.pipe] = source
            if source.peer:
                channels[source.peer.value] = source
    every = list(channels)
    deadline = time.monotonic() + timeout
    while True:
        ready: list[Source] = [s for s in sources if isinstance(s, Output) and s.waiting()]
        pause = 0 if ready else max(0, min(_POLL, deadline - time.monotonic()))
        if not every:
            time.sleep(pause)
        # Windows waits on at most 63 objects at once.
        for at in range(0, len(every), 60):
            ready += [channels[h] for h in connection.wait(every[at : at + 60], 0 if at else pause)]
        if ready or time.monotonic() >= deadline:
            return list(dict.fromkeys(ready))
