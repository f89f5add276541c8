"""Notes and segments over one of Dask's comms. The notebook and a host each have one end.

A segment crosses once. The other end keeps its copy for as long as the original's handle lives.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from distributed.protocol import to_serialize

from nbpar import system
from nbpar.errors import MemoryLimitError, NbparError, TransferError
from nbpar.system.address import Piece, address_of, equal
from nbpar.transfer.memory.segment_cache import require_room

_PIECE = 8 << 20
#: A comm buffers whatever it is given, in the scheduler too. This many bytes may be unconfirmed.
_WINDOW = 16 << 20
_STEP = 64 << 10


class LinkSegment(NamedTuple):
    handle: system.Handle
    size: int
    #: Where its data starts, and an earlier one whose data may start with the same bytes.
    #: Those need not cross again.
    start: int = 0
    like: LinkSegment | None = None


class _Note(NamedTuple):
    data: bytes
    segments: Sequence[LinkSegment]
    wanted: Callable[[], bool]


#: Takes a note and its segments, or the reason why there was no room for them.
OnNote = Callable[[bytes, list[system.Handle], NbparError | None], None]


class Link:
    """`send` and `close` are for any thread, and do not wait. The rest runs in ``loop``."""

    def __init__(self, loop: asyncio.AbstractEventLoop, receiver: OnNote) -> None:
        self._loop, self._receiver = loop, receiver
        self._queue: deque[_Note] = deque()
        self._ahead: deque[tuple[Any, ...]] = deque()
        self._stirred = asyncio.Event()
        self._closed = False
        self._numbers = itertools.count()
        #: The numbers of the segments that the other end has, and by number those that this end has.
        self._there: weakref.WeakKeyDictionary[system.Handle, int] = weakref.WeakKeyDictionary()
        self._here: dict[int, tuple[system.Handle, int] | NbparError] = {}
        self._refused: set[int] = set()
        self._unconfirmed = self._owed = 0
        #: The bytes of notes and segments that have been sent.
        self.sent = 0

    def send(
        self,
        data: bytes,
        segments: Sequence[LinkSegment] = (),
        wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        """Notes arrive in order. One is dropped, even halfway, once it is no longer ``wanted``."""
        self._queue.append(_Note(data, segments, wanted))
        self._stir()

    def send_ahead(self, data: bytes) -> None:
        """Overtakes what waits to be sent."""
        self._tell("note", data, ())

    def close(self) -> None:
        self._closed = True
        self._stir()

    def _tell(self, *step: Any) -> None:
        self._ahead.append(step)
        self._stir()

    def _stir(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has ended.
            self._loop.call_soon_threadsafe(self._stirred.set)

    async def carry(self, comm: Any) -> None:
        """Returns after `close`. Raises `OSError` if the other end goes away."""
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
            self._here.clear()

    async def _write(self) -> None:
        while not self._closed:
            self._stirred.clear()
            steps = self._take_ahead()
            size = 0
            while self._queue and self._unconfirmed + size < _WINDOW:
                if missing := self._missing(self._queue[0]):
                    await self._put(steps)
                    steps = []
                    await self._upload(missing, self._queue[0].wanted)
                    del missing
                elif step := self._finish(self._queue.popleft()):
                    steps.append(step)
                    size += len(step[1])
            await self._put(steps)
            await self._stirred.wait()

    def _take_ahead(self) -> list[tuple[Any, ...]]:
        return [self._ahead.popleft() for _ in range(len(self._ahead))]

    def _missing(self, note: _Note) -> LinkSegment | None:
        lacking = (segment for segment in note.segments if segment.handle not in self._there)
        return next(lacking, None) if note.wanted() else None

    def _finish(self, note: _Note) -> tuple[Any, ...] | None:
        if not note.wanted():
            return None
        numbers = [self._there[segment.handle] for segment in note.segments]
        for segment, number in zip(note.segments, numbers, strict=True):
            if number in self._refused:
                del self._there[segment.handle]  # There may be room next time.
        return "note", note.data, numbers

    async def _put(self, steps: list[tuple[Any, ...]], size: int = 0) -> None:
        if steps:
            size += sum(len(step[1]) for step in steps if step[0] == "note")
            self._unconfirmed += size
            self.sent += size
            await self._comm.write((size, steps))

    async def _upload(self, segment: LinkSegment, wanted: Callable[[], bool]) -> None:
        number, view = next(self._numbers), _mapped(segment)
        steps: list[tuple[Any, ...]] = [("segment", number, segment.size)]
        done = segment.start
        if (like := segment.like) and (earlier := self._there.get(like.handle)) is not None:
            common = _in_common(view[done:], _mapped(like)[like.start :])
            steps.append(("copy", number, done, earlier, like.start, common))
            done += common
        await self._put(steps)
        while done < segment.size and number not in self._refused:
            if self._closed or not wanted():
                self._tell("drop", number)
                if self._closed:
                    self._queue.clear()
                return
            self._stirred.clear()
            await self._put(self._take_ahead())
            if self._unconfirmed >= _WINDOW:
                await self._stirred.wait()
                continue
            piece = view[done : done + _PIECE]
            await self._put([("piece", number, done, to_serialize(piece))], len(piece))
            done += len(piece)
        self._there[segment.handle] = number
        weakref.finalize(segment.handle, self._tell, "drop", number).atexit = False

    async def _read(self) -> None:
        while True:
            self._take(*await self._comm.read())

    def _take(self, size: int, steps: Sequence[tuple[Any, ...]]) -> None:
        for kind, *parts in steps:
            getattr(self, f"_on_{kind}")(*parts)
        self._owed += size
        if self._owed >= _PIECE:
            self._tell("confirm", self._owed)
            self._owed = 0

    def _on_confirm(self, size: int) -> None:
        self._unconfirmed -= size
        self._stirred.set()

    def _on_refuse(self, number: int) -> None:
        self._refused.add(number)

    def _on_drop(self, number: int) -> None:
        self._here.pop(number, None)

    def _on_segment(self, number: int, size: int) -> None:
        def create() -> None:
            require_room(size)
            self._here[number] = system.create_segment(size), size

        self._attempt(number, create)

    def _on_copy(self, number: int, offset: int, source: int, start: int, size: int) -> None:
        if isinstance(earlier := self._here[source], NbparError):
            self._fail(number, earlier)
        elif size:
            self._on_piece(number, offset, _mapped(LinkSegment(*earlier))[start : start + size])

    def _on_piece(self, number: int, offset: int, data: memoryview) -> None:
        if not isinstance(segment := self._here[number], NbparError):
            pieces = [Piece(offset, address_of(data), len(data))]
            self._attempt(number, functools.partial(system.write_segment, *segment, pieces))

    def _attempt(self, number: int, action: Callable[[], None]) -> None:
        try:
            action()
        except MemoryLimitError as error:
            self._fail(number, error.with_traceback(None))
        except OSError as error:
            text = f"The data could not be put in shared memory: {error.strerror}."
            self._fail(number, TransferError(text))

    def _fail(self, number: int, error: NbparError) -> None:
        self._here[number] = error
        self._tell("refuse", number)

    def _on_note(self, data: bytes, numbers: Sequence[int]) -> None:
        found = [self._here[number] for number in numbers]
        error = next((entry for entry in found if isinstance(entry, NbparError)), None)
        self._receiver(data, [entry[0] for entry in found if isinstance(entry, tuple)], error)


def _mapped(segment: LinkSegment) -> memoryview:
    return system.map_segment(segment.handle, segment.size, "read")


def _in_common(a: memoryview, b: memoryview) -> int:
    """How many bytes they start with alike, to the nearest step."""
    size, first, second = min(len(a), len(b)), address_of(a), address_of(b)
    for at in range(0, size, _STEP):
        if not equal(first + at, second + at, min(_STEP, size - at)):
            return at
    return size
