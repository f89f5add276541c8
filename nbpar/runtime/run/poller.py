"""This module waits for a run's workers, at a cost that does not grow with their number."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbpar import system
from nbpar.runtime.pool.backend import Backend
from .worker_handle import Phase, WorkerHandle

#: While messages keep coming, the workers' clocks are looked at after this many seconds of waiting.
CLOCK_SECONDS = 0.025
#: A wait that overruns by more than this many seconds was suspended, as a closed laptop is.
_OVERRUN_SECONDS = 0.25
#: When many workers have replied at once, this many get new work before the next are heard.
_AT_ONCE = 4


class Ready(NamedTuple):
    """This is what one wait has found."""

    #: These workers have sent a message or died, and these have printed something.
    channels: list[WorkerHandle]
    outputs: list[WorkerHandle]
    #: The seconds to add to the other workers' clocks, or None if it is not yet time for that.
    waited: float | None


class Poller:
    """This keeps one set of streams to wait on, until the run's workers change."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._wait: Callable[[float], list[Any]] | None = None
        self._owners: dict[Any, WorkerHandle] = {}
        self._wakeup: system.WakeupPipe | None = None
        self._waited = 0.0
        #: These streams were found ready, and have not been handed out yet.
        self._ready: list[Any] = []

    def reset(self) -> None:
        """Note that a worker has joined or left the run."""
        self._wait, self._ready = None, []

    def wait(
        self, handles: Sequence[WorkerHandle], timeout: float, wakeup: system.WakeupPipe | None
    ) -> Ready:
        if self._wait is None or wakeup is not self._wakeup:
            self._owners = {
                stream: handle
                for handle in handles
                if not handle.has_left
                for child in [handle.worker.child]
                for stream in (child.channel, child.stdout, child.stderr)
            }
            self._wakeup, self._ready = wakeup, []
            self._wait = self._backend.waiter([*self._owners, *([wakeup.output] if wakeup else ())])
        if not self._ready:
            began, self._ready = time.monotonic(), self._wait(timeout)
            self._waited += min(time.monotonic() - began, timeout + _OVERRUN_SECONDS)
        streams, self._ready = self._ready[:_AT_ONCE], self._ready[_AT_ONCE:]
        is_clock_due = not streams or (self._waited >= CLOCK_SECONDS and not self._ready)
        channels, outputs = list[WorkerHandle](), list[WorkerHandle]()
        for stream in streams:
            if (handle := self._owners.get(stream)) is None:
                stream.read()  # It is the pipe that wakes this thread.
            elif handle.phase is Phase.DONE:
                self.reset()
            else:
                (channels if stream is handle.worker.child.channel else outputs).append(handle)
        if not is_clock_due:
            return Ready(channels, outputs, None)
        waited, self._waited = self._waited, 0.0
        return Ready(channels, outputs, waited)
