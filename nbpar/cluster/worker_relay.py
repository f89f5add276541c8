"""In an agent: a leased worker, and the thread that talks to it for the notebook."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from nbpar import system
from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import OUTPUT_KINDS, Kind, Message
from nbpar.runtime.pool.worker import Worker
from nbpar.system import cgroups, descriptors

from . import host_protocol
from .host_protocol import PageSnapshot, WorkerExit, WorkerUpdate

#: A page and its clock must be read at one moment, or items could be handed out twice.
_MOMENT = 0.005


class Uplink:
    """Hold ``lock`` from looking at a page until it is sent, so that pages arrive in order."""

    def __init__(self, channel: system.Channel) -> None:
        self._channel = channel
        self.lock = threading.RLock()

    def send(
        self, *note: Any, handles: Sequence[system.Handle] = (), sizes: Sequence[int] = ()
    ) -> None:
        with self.lock, contextlib.suppress(EOFError):
            self._channel.send(pickle.dumps((pickle.dumps(note, 5), sizes), 5), handles)


class WorkerRelay:
    def __init__(self, token: int, worker: Worker, uplink: Uplink) -> None:
        self.token, self.worker, self._uplink = token, worker, uplink
        self._wakeup = system.WakeupPipe()
        self._inbox: deque[Message] = deque()
        self._relayed = self._read = 0
        self._released = False
        self._oom_kills = cgroups.oom_kills()
        #: Runs only while the worker owes an answer, so that time on the network is not its own.
        self._clock = 0.0
        self._since: float | None = time.monotonic()
        worker.status.cancelled = worker.status.displays_shown = 0
        if worker.greeted:
            self._relay(Message(Kind.HELLO))
        self._thread = threading.Thread(target=self._serve, name="nbpar-ward", daemon=True)
        self._thread.start()

    @property
    def is_working(self) -> bool:
        return self._since is not None

    def deliver(self, message: Message) -> None:
        self._inbox.append(message)
        self._wakeup.wake()

    def note_read(self, size: int) -> None:
        self._read = size
        self._wakeup.wake()

    def release(self) -> None:
        self._released = True
        self._wakeup.wake()
        self._thread.join()

    def look(self) -> PageSnapshot:
        while True:
            began, since = time.monotonic(), self._since
            page = bytes(self.worker.child.page)
            if time.monotonic() - began < _MOMENT:
                clock = self._clock + (0 if since is None else max(0, began - since))
                return PageSnapshot(page.rstrip(b"\0"), clock, self.worker.child.pid)

    def _serve(self) -> None:
        child = self.worker.child
        while not self._released:
            sources: list[Any] = [self._wakeup.output]
            if self._relayed - self._read < host_protocol.UNREAD:
                sources += child.channel, child.stdout, child.stderr
            ready = system.wait(sources, 60)
            if self._wakeup.output in ready:
                self._wakeup.output.read()
            while self._inbox:
                self._since = time.monotonic()
                with contextlib.suppress(EOFError):  # The next round finds the channel closed.
                    self.worker.send(self._inbox.popleft())
            try:
                if child.channel in ready:
                    self._relay(self.worker.receive())
                elif child.stdout in ready or child.stderr in ready:
                    self._tell()
            except EOFError:
                self._tell(ending=self._ending())
                return
            except OSError as error:
                text = f"A message from a worker could not be received: {error.strerror}."
                self._tell(error=TransferError(f"{text}\n  {descriptors.describe_open()}"))
                return

    def _relay(self, message: Message) -> None:
        self.worker.greeted = True
        wire, handles, sizes = host_protocol.flatten(message)
        with self._uplink.lock:
            if message.kind not in OUTPUT_KINDS:
                self._clock, self._since = self.look().clock, None
            if len(handles) != len(sizes):
                text = "A result holds a descriptor, which cannot cross hosts. Return plain data."
                self._tell(error=TransferError(text))
            else:
                self._tell(handles, sizes, message=pickle.dumps(wire, 5))

    def _ending(self) -> WorkerExit:
        code = self.worker.child.exit_code()
        starved = code == -9 and cgroups.oom_kills() > self._oom_kills
        failure_text = self.worker.launcher.failure_text() if code is None else ""
        return WorkerExit(code, failure_text, system.memory() if starved else None)

    def _tell(
        self, handles: Sequence[system.Handle] = (), sizes: Sequence[int] = (), **parts: Any
    ) -> None:
        """What was printed before a message comes before it."""
        child = self.worker.child
        printed = [_drain(stream) for stream in (child.stdout, child.stderr)]
        with self._uplink.lock:
            news = WorkerUpdate(self.token, self.look(), printed[0], printed[1], **parts)
            self._relayed += news.size
            self._uplink.send("news", [news], handles=handles, sizes=sizes)


def _drain(stream: system.Output) -> bytes:
    """Bounded, because a worker may never stop printing."""
    return b"".join(data for _, data in zip(range(16), iter(stream.read, b""), strict=False))
