"""In the notebook: a worker on a host, with the parts that a run knows from a local one.

The link's thread only appends to what is here. The run's thread takes it in `RemoteWorker.catch_up`.
"""

from __future__ import annotations

import pickle
import queue
import time
from collections import deque
from typing import TYPE_CHECKING, Any, cast

from nbpar import system
from nbpar.errors import NbparError, TransferError
from nbpar.runtime.common.protocol import Kind, Message
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.pool.worker import Worker

from . import host_environment, host_protocol
from .host_protocol import PageSnapshot, WorkerExit, WorkerUpdate
from .link import LinkSegment

if TYPE_CHECKING:
    from .hosts import HostConnection

#: A round trip that took longer was spent on the data.
_LONGEST_TRIP = 0.05


class RemoteStream:
    """What a run waits for: a worker's channel, or one of its streams."""

    def __init__(self, mirror: RemoteWorker) -> None:
        self.mirror = mirror
        self.waiting: deque[Any] = deque()

    def read(self) -> bytes:
        data: bytes = self.waiting.popleft() if self.waiting else b""
        self.mirror.note_read(len(data))
        return data


class _Process:
    """Stands for both the child and its launcher."""

    def __init__(self, mirror: RemoteWorker) -> None:
        self.channel, self.stdout, self.stderr = (
            RemoteStream(mirror),
            RemoteStream(mirror),
            RemoteStream(mirror),
        )
        self.pid = 0
        self.ending: WorkerExit | None = None

    def running(self) -> bool:
        return self.ending is None

    def exit_code(self) -> int | None:
        return self.ending.code if self.ending else None

    def failure_text(self) -> str:
        return self.ending.failure_text if self.ending else ""


class RemoteWorker(Worker):
    def __init__(self, host: HostConnection, token: int) -> None:
        self._page = memoryview(bytearray(system.PAGE_SIZE))
        self._process, status = _Process(self), StatusPage.over(self._page)
        status.copied_at = 0.0
        super().__init__(cast(Any, self._process), cast(Any, self._process), 0, status)
        self.host = self.connection = host
        self.token = token
        #: Whoever is waiting for it is woken through this.
        self.wakeup: queue.SimpleQueue[None] | None = None
        self.hints: deque[str] = deque()
        self.released = False
        self._look: PageSnapshot | None = None
        self._fields = 0, 0
        self._sent_at = 0.0
        self._read = self._read_told = 0

    @property
    def lost(self) -> bool:
        """One that had crashed before its host was lost is still its item's doing."""
        return self.connection.lost and self._process.exit_code() is None

    def hear(
        self, news: WorkerUpdate, handles: list[system.Handle], error: NbparError | None
    ) -> None:
        """In the link's thread."""
        process = self._process
        if news.look:
            self._look, process.pid = news.look, news.look.pid
        for stream, data in ((process.stdout, news.stdout), (process.stderr, news.stderr)):
            if data:
                stream.waiting.append(data)
        if error := error or news.error:
            process.channel.waiting.append(error)
        elif news.message:
            process.channel.waiting.append((news.message, handles, time.monotonic()))
        elif news.ending and not process.ending:
            process.ending = news.ending
            if news.ending.starved:
                self.connection.out_of_memory[process.pid] = news.ending.starved
            process.channel.waiting.append(EOFError())
        elif not news.size:
            return
        self.wake()

    def wake(self) -> None:
        if wakeup := self.wakeup:
            wakeup.put(None)

    def catch_up(self) -> None:
        """Bring the slot up to date, in both directions."""
        self._send_fields()
        if look := self._look:
            self._page[:] = look.page.ljust(system.PAGE_SIZE, b"\0")
            self.status.cancelled, self.status.displays_shown = self._fields
            self.status.copied_at = look.clock

    def _send_fields(self) -> None:
        if (fields := (self.status.cancelled, self.status.displays_shown)) != self._fields:
            self._fields = fields
            self.connection.tell("fields", self.token, *fields)

    def note_read(self, size: int) -> None:
        self._read += size
        if self._read - self._read_told > host_protocol.UNREAD // 4:
            self._read_told = self._read
            self.connection.tell("read", self.token, self._read)

    def send(self, message: Message) -> None:
        if message.kind == Kind.BEGIN:
            state = host_environment.leaving(message.body.process_state)
            rank = message.body.rank._replace(host=self.connection.number)
            message = message._replace(body=message.body._replace(process_state=state, rank=rank))
        wire, handles, sizes = host_protocol.flatten(message)
        if len(handles) != len(sizes):
            raise TransferError(
                "The data holds a pipe, a socket or shared memory, which cannot cross hosts.\n"
                "  Send plain data, or run on this machine."
            )
        segments = list(map(LinkSegment, handles, sizes))
        if message.kind == Kind.BEGIN and isinstance(stream := message.payloads[0].stream, tuple):
            at, start, _ = stream
            segments[at] = self.connection.in_succession(segments[at]._replace(start=start))
        self._send_fields()
        self._sent_at = time.monotonic()
        data = pickle.dumps(("message", self.token, wire), 5)
        self.connection.link.send(data, segments, lambda: not self.released)

    def receive(self) -> Message:
        arrived = self._process.channel.waiting.popleft()
        if isinstance(arrived, Exception):
            raise arrived
        data, handles, when = arrived
        self.note_read(len(data))
        message = Message.from_wire(pickle.loads(data), handles)
        if message.kind != Kind.RESULTS:
            return message
        # The network is a chunk overhead on each chunk, which the scheduler sizes chunks to dwarf.
        outcome, host = message.body, self.connection
        trip = host.round_trip = min(
            host.round_trip, max(0, when - self._sent_at - outcome.seconds)
        )
        trip = min(trip, _LONGEST_TRIP)
        outcome = outcome._replace(
            seconds=outcome.seconds + trip, chunk_overhead=outcome.chunk_overhead + trip
        )
        return message._replace(body=outcome)

    def release(self) -> None:
        """The cycles through its sources would hold unread results until a collection."""
        self.released = True
        self._process.channel.waiting.clear()
