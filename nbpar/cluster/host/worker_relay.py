"""A relay is the agent's thread for one leased worker, between that worker and the kernel."""

import contextlib
import itertools
import pickle
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from nbpar import system
from nbpar.cluster.host_protocol import MAX_UNREAD, PageSnapshot, WorkerExit, WorkerUpdate, flatten
from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import OUTPUT_KINDS, Kind, Message
from nbpar.runtime.pool.worker import Worker
from nbpar.system import Handle, cgroups, descriptors

#: A status page and its clock must be read within this many seconds, or an item could run twice.
_MAX_SKEW = 0.005


class KernelChannel:
    """This is the agent's channel. Hold ``lock`` until a snapshot is sent, to keep their order."""

    def __init__(self, channel: system.Channel) -> None:
        self._channel = channel
        self.lock = threading.RLock()

    def send(self, *packet: Any, handles: Sequence[Handle] = (), sizes: Sequence[int] = ()) -> None:
        with self.lock, contextlib.suppress(EOFError):
            self._channel.send(pickle.dumps((pickle.dumps(packet, 5), sizes), 5), handles)


class WorkerRelay:
    """This is a leased worker, and the thread that relays its messages and output."""

    def __init__(self, token: int, worker: Worker, kernel: KernelChannel) -> None:
        self.token, self.worker, self._kernel = token, worker, kernel
        self._wakeup = system.WakeupPipe()
        self._inbox: deque[Message] = deque()
        self._relayed = self._read = 0
        self._released = False
        self._oom_kills = cgroups.oom_kills()
        #: The clock runs only while the worker owes an answer, so network time is not counted.
        self._clock = 0.0
        self._working_since: float | None = time.monotonic()
        worker.status.cancelled = worker.status.displays_shown = 0
        if worker.greeted:
            self._relay(Message(Kind.HELLO))
        self._thread = threading.Thread(target=self._serve, name="nbpar-relay", daemon=True)
        self._thread.start()

    @property
    def is_working(self) -> bool:
        return self._working_since is not None

    def deliver(self, message: Message) -> None:
        self._inbox.append(message)
        self._wakeup.wake()

    def mark_read(self, size: int) -> None:
        self._read = size
        self._wakeup.wake()

    def release(self) -> None:
        self._released = True
        self._wakeup.wake()
        self._thread.join()

    def snapshot(self) -> PageSnapshot:
        while True:
            began, since = time.monotonic(), self._working_since
            page = bytes(self.worker.child.page)
            if time.monotonic() - began < _MAX_SKEW:
                clock = self._clock + (0 if since is None else max(0, began - since))
                return PageSnapshot(page.rstrip(b"\0"), clock, self.worker.child.pid)

    def _serve(self) -> None:
        child = self.worker.child
        while not self._released:
            sources: list[Any] = [self._wakeup.output]
            if self._relayed - self._read < MAX_UNREAD:
                sources += child.channel, child.stdout, child.stderr
            ready = system.wait(sources, 60)
            if self._wakeup.output in ready:
                self._wakeup.output.read()
            while self._inbox:
                self._working_since = time.monotonic()
                with contextlib.suppress(EOFError):  # The next round finds the channel closed.
                    self.worker.send(self._inbox.popleft())
            try:
                if child.channel in ready:
                    self._relay(self.worker.receive())
                elif child.stdout in ready or child.stderr in ready:
                    self._send_update()
            except EOFError:
                self._send_update(exit=self._exit())
                return
            except OSError as error:
                text = f"A message from a worker could not be received: {error.strerror}."
                self._send_update(error=TransferError(f"{text}\n  {descriptors.describe_open()}"))
                return

    def _relay(self, message: Message) -> None:
        self.worker.greeted = True
        wire, handles, sizes = flatten(message)
        with self._kernel.lock:
            if message.kind not in OUTPUT_KINDS:
                self._clock, self._working_since = self.snapshot().clock, None
            if len(handles) != len(sizes):
                text = "A result holds a descriptor, which cannot cross hosts. Return plain data."
                self._send_update(error=TransferError(text))
            else:
                self._send_update(handles, sizes, message=pickle.dumps(wire, 5))

    def _exit(self) -> WorkerExit:
        code = self.worker.child.exit_code()
        oom_killed = code == -9 and cgroups.oom_kills() > self._oom_kills
        failure_text = self.worker.launcher.failure_text() if code is None else ""
        return WorkerExit(code, failure_text, system.memory() if oom_killed else None)

    def _send_update(
        self, handles: Sequence[Handle] = (), sizes: Sequence[int] = (), **parts: Any
    ) -> None:
        """Send an update, which also carries whatever the worker has printed before it."""
        child = self.worker.child
        printed = [_drain(stream) for stream in (child.stdout, child.stderr)]
        with self._kernel.lock:
            update = WorkerUpdate(self.token, self.snapshot(), printed[0], printed[1], **parts)
            self._relayed += update.size
            self._kernel.send("updates", [update], handles=handles, sizes=sizes)


def _drain(stream: system.Output) -> bytes:
    """Read what is waiting, up to a limit, because a worker may never stop printing."""
    return b"".join(itertools.islice(iter(stream.read, b""), 16))
