"""A link carries packets and segments over a Dask comm, between the kernel and a Dask worker.

A packet is bytes, and may refer to segments. A segment crosses once, in pieces, before the first
packet that needs it. The other end keeps its copy for as long as the original's handle lives, or
refuses it for lack of room. Each write to the comm is a list of commands, such as "piece" or
"drop", which the other end's `_on_*` methods carry out.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from distributed.protocol import to_serialize

from nbpar import system
from nbpar.errors import MemoryLimitError, NbparError, TransferError
from nbpar.system.address import Piece, address_of, equal
from nbpar.transfer.memory.segment_cache import require_room

#: Segments are sent in pieces of the first size, and compared in blocks of the second.
_PIECE, _BLOCK = 8 << 20, 64 << 10
#: A comm buffers whatever it is given, in the scheduler too. This many bytes may be unconfirmed.
_WINDOW = 16 << 20


class LinkSegment(NamedTuple):
    """This is a segment to send over a link."""

    handle: system.Handle
    size: int
    #: Its data begins at ``start``. Leading bytes that it shares with ``like`` do not cross again.
    start: int = 0
    like: LinkSegment | None = None


class _Packet(NamedTuple):
    data: bytes
    segments: Sequence[LinkSegment]
    wanted: Callable[[], bool]


_Command = tuple[Any, ...]
#: This takes a packet and its segments, or the reason why there was no room for them.
OnPacket = Callable[[bytes, list[system.Handle], NbparError | None], None]


class Link:
    """This is one end of a link. It runs in ``loop``, but any thread may send or close it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, receiver: OnPacket) -> None:
        self._loop, self._receiver = loop, receiver
        self._queue: deque[_Packet] = deque()
        self._urgent: deque[_Command] = deque()
        self._wakeup = asyncio.Event()
        self._closed = False
        self._numbers = itertools.count()
        #: Segments are numbered. These are the ones that each end holds for the other.
        self._at_peer: weakref.WeakKeyDictionary[system.Handle, int] = weakref.WeakKeyDictionary()
        self._received: dict[int, tuple[system.Handle, int] | NbparError] = {}
        self._refused: set[int] = set()
        self._unconfirmed = self._to_confirm = 0
        self.bytes_sent = 0

    def send(
        self,
        data: bytes,
        segments: Sequence[LinkSegment] = (),
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Send a packet, in order. It is dropped, even halfway, once it is no longer ``wanted``."""
        self._queue.append(_Packet(data, segments, wanted))
        self._wake()

    def send_urgent(self, data: bytes) -> None:
        """Send a packet ahead of all that are waiting."""
        self._send_command("packet", data, ())

    def close(self) -> None:
        self._closed = True
        self._wake()

    def _send_command(self, *command: Any) -> None:
        self._urgent.append(command)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._wakeup.set)

    async def serve(self, comm: Any) -> None:
        """Serve the comm until `close`. Raise `OSError` if the other end goes away."""
        comm.allow_offload = False
        self._comm = comm
        tasks = [asyncio.ensure_future(job) for job in (self._read(), self._write())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            errors = [task.exception() for task in done]
            if error := next(filter(None, errors), None):
                raise error
        finally:
            self._closed = True
            for task in tasks:
                task.cancel()
            comm.abort()
            self._queue.clear()
            self._received.clear()

    async def _write(self) -> None:
        while not self._closed:
            self._wakeup.clear()
            commands, size = self._take_urgent(), 0
            while self._queue and self._unconfirmed + size < _WINDOW:
                if missing := self._missing_segment(self._queue[0]):
                    await self._write_commands(commands)
                    commands = []
                    await self._upload(missing, self._queue[0].wanted)
                    del missing
                elif command := self._packet_command(self._queue.popleft()):
                    commands.append(command)
                    size += len(command[1])
            await self._write_commands(commands)
            await self._wakeup.wait()

    def _take_urgent(self) -> list[_Command]:
        return [self._urgent.popleft() for _ in range(len(self._urgent))]

    def _missing_segment(self, packet: _Packet) -> LinkSegment | None:
        lacking = (segment for segment in packet.segments if segment.handle not in self._at_peer)
        return next(lacking, None) if packet.wanted() else None

    def _packet_command(self, packet: _Packet) -> _Command | None:
        if not packet.wanted():
            return None
        numbers = [self._at_peer[segment.handle] for segment in packet.segments]
        for segment, number in zip(packet.segments, numbers, strict=True):
            if number in self._refused:
                del self._at_peer[segment.handle]  # There may be room next time.
        return "packet", packet.data, numbers

    async def _write_commands(self, commands: list[_Command], size: int = 0) -> None:
        if commands:
            size += sum(len(command[1]) for command in commands if command[0] == "packet")
            self._unconfirmed += size
            self.bytes_sent += size
            await self._comm.write((size, commands))

    async def _upload(self, segment: LinkSegment, wanted: Callable[[], bool]) -> None:
        number, view = next(self._numbers), _mapped(segment)
        commands: list[_Command] = [("segment", number, segment.size)]
        done = segment.start
        if (like := segment.like) and (earlier := self._at_peer.get(like.handle)) is not None:
            common = _common_prefix(view[done:], _mapped(like)[like.start :])
            commands.append(("copy", number, done, earlier, like.start, common))
            done += common
        await self._write_commands(commands)
        while done < segment.size and number not in self._refused:
            if self._closed or not wanted():
                self._send_command("drop", number)
                if self._closed:
                    self._queue.clear()
                return
            self._wakeup.clear()
            await self._write_commands(self._take_urgent())
            if self._unconfirmed >= _WINDOW:
                await self._wakeup.wait()
                continue
            piece = view[done : done + _PIECE]
            await self._write_commands([("piece", number, done, to_serialize(piece))], len(piece))
            done += len(piece)
        self._at_peer[segment.handle] = number
        weakref.finalize(segment.handle, self._send_command, "drop", number).atexit = False

    async def _read(self) -> None:
        while True:
            self._carry_out(*await self._comm.read())

    def _carry_out(self, size: int, commands: Sequence[_Command]) -> None:
        for kind, *parts in commands:
            getattr(self, f"_on_{kind}")(*parts)
        self._to_confirm += size
        if self._to_confirm >= _PIECE:
            self._send_command("confirm", self._to_confirm)
            self._to_confirm = 0

    def _on_confirm(self, size: int) -> None:
        self._unconfirmed -= size
        self._wakeup.set()

    def _on_refuse(self, number: int) -> None:
        self._refused.add(number)

    def _on_drop(self, number: int) -> None:
        self._received.pop(number, None)

    def _on_segment(self, number: int, size: int) -> None:
        with self._refusing_on_error(number):
            require_room(size)
            self._received[number] = system.create_segment(size), size

    def _on_copy(self, number: int, offset: int, source: int, start: int, size: int) -> None:
        if isinstance(earlier := self._received[source], NbparError):
            self._refuse(number, earlier)
        elif size:
            self._on_piece(number, offset, _mapped(LinkSegment(*earlier))[start : start + size])

    def _on_piece(self, number: int, offset: int, data: memoryview) -> None:
        if not isinstance(segment := self._received[number], NbparError):
            with self._refusing_on_error(number):
                system.write_segment(*segment, [Piece(offset, address_of(data), len(data))])

    @contextlib.contextmanager
    def _refusing_on_error(self, number: int) -> Iterator[None]:
        try:
            yield
        except MemoryLimitError as error:
            self._refuse(number, error.with_traceback(None))
        except OSError as error:
            text = f"The data could not be put in shared memory: {error.strerror}."
            self._refuse(number, TransferError(text))

    def _refuse(self, number: int, error: NbparError) -> None:
        self._received[number] = error
        self._send_command("refuse", number)

    def _on_packet(self, data: bytes, numbers: Sequence[int]) -> None:
        found = [self._received[number] for number in numbers]
        error = next((entry for entry in found if isinstance(entry, NbparError)), None)
        self._receiver(data, [entry[0] for entry in found if isinstance(entry, tuple)], error)


def _mapped(segment: LinkSegment) -> memoryview:
    return system.map_segment(segment.handle, segment.size, "read")


def _common_prefix(a: memoryview, b: memoryview) -> int:
    """Return how many leading bytes are equal, rounded down to a whole block."""
    size, first, second = min(len(a), len(b)), address_of(a), address_of(b)
    for at in range(0, size, _BLOCK):
        if not equal(first + at, second + at, min(_BLOCK, size - at)):
            return at
    return size
