"""A remote process is the kernel's copy of what a worker on a host has sent, printed and recorded.

The link's thread only appends to it, in `apply`. The run's thread reads it as it would a child.
"""

from __future__ import annotations

import queue
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from nbpar.cluster.host_protocol import MAX_UNREAD, PageSnapshot, WorkerExit, WorkerUpdate
from nbpar.errors import NbparError
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.pool.worker import Host
from nbpar.system import PAGE_SIZE, Handle


class RemoteStream:
    """This is a remote worker's channel or one of its output streams, which a run can wait for."""

    def __init__(self, process: RemoteProcess) -> None:
        self.process = process
        self.waiting: deque[Any] = deque()

    def read(self) -> bytes:
        data: bytes = self.waiting.popleft() if self.waiting else b""
        self.process.mark_read(len(data))
        return data


class RemoteProcess:
    """This stands in for a worker's `system.Child` and launcher. ``notify`` reaches its agent."""

    def __init__(self, token: int, host: Host, notify: Callable[..., None]) -> None:
        self.token, self._host, self._notify = token, host, notify
        self.channel, self.stdout, self.stderr = (RemoteStream(self) for _ in range(3))
        self._page = memoryview(bytearray(PAGE_SIZE))
        self.status = StatusPage.over(self._page)
        self.status.copied_at = 0.0
        #: The thread that is waiting for this worker is woken through this queue.
        self.wakeup: queue.SimpleQueue[None] | None = None
        self.hints: deque[str] = deque()
        self.released = False
        self._exit: WorkerExit | None = None
        self._snapshot: PageSnapshot | None = None
        self._status_sent = 0, 0
        self.pid = self._read = self._read_reported = 0

    def running(self) -> bool:
        return self._exit is None

    def exit_code(self) -> int | None:
        return self._exit.code if self._exit else None

    def failure_text(self) -> str:
        return self._exit.failure_text if self._exit else ""

    def apply(self, update: WorkerUpdate, handles: list[Handle], error: NbparError | None) -> None:
        if update.snapshot:
            self._snapshot, self.pid = update.snapshot, update.snapshot.pid
        for stream, data in ((self.stdout, update.stdout), (self.stderr, update.stderr)):
            if data:
                stream.waiting.append(data)
        if error := error or update.error:
            self.channel.waiting.append(error)
        elif update.message:
            self.channel.waiting.append((update.message, handles, time.monotonic()))
        elif update.exit and not self._exit:
            self._exit = update.exit
            if update.exit.out_of_memory:
                self._host.out_of_memory[self.pid] = update.exit.out_of_memory
            self.channel.waiting.append(EOFError())
        elif not update.size:
            return
        self.wake()

    def wake(self) -> None:
        if wakeup := self.wakeup:
            wakeup.put(None)

    def sync_status(self) -> None:
        """Bring the status page up to date, in both directions."""
        self.send_status()
        if snapshot := self._snapshot:
            self._page[:] = snapshot.page.ljust(PAGE_SIZE, b"\0")
            self.status.cancelled, self.status.displays_shown = self._status_sent
            self.status.copied_at = snapshot.clock

    def send_status(self) -> None:
        """Send the two fields of the status page that the kernel writes, if they have changed."""
        if (fields := (self.status.cancelled, self.status.displays_shown)) != self._status_sent:
            self._status_sent = fields
            self._notify("status", self.token, *fields)

    def mark_read(self, size: int) -> None:
        self._read += size
        if self._read - self._read_reported > MAX_UNREAD // 4:
            self._read_reported = self._read
            self._notify("read", self.token, self._read)

    def release(self) -> None:
        """Drop unread results, which the cycle with the streams would hold until a collection."""
        self.released = True
        self.channel.waiting.clear()
