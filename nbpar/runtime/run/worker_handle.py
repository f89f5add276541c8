"""This module defines what the kernel knows of one worker during one run."""

import enum
import time

from nbpar.runtime.pool.worker import Worker
from .chunk import Chunk
from .lines import LineBuffer


class Phase(enum.Enum):
    """This says how far a worker has come in a run. The values are shown to the user."""

    STARTING = "starting"
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "running"
    ANSWERING = "answering"
    ENDING = "finishing"
    DONE = "done"
    GONE = "gone"


class WorkerHandle:
    """This is one worker's phase, chunk and output in a run. A replacement gets a new handle."""

    def __init__(
        self, rank: int, worker: Worker, title: str | None = None, noun: str = "worker"
    ) -> None:
        worker.join_run(rank, title)
        worker.title = title or f"{noun} {rank}"
        self.rank, self.worker, self.status = rank, worker, worker.status
        #: Messages call the worker by its title, and each line of its output starts with its label.
        self.title, self.label = worker.title, f"[{worker.title}] "
        self.phase = Phase.STARTING
        self.chunk: Chunk | None = None
        #: After this many seconds, the worker starts no further item of its chunk.
        self.time_limit = 0.0
        self.chunks_done = 0
        #: These objects must stay alive until the worker has unpacked the chunk.
        self.keep_alive: object = None
        #: How many of the run's definitions the worker has been sent. With none, it has not begun.
        self.definitions_sent = 0
        self.lines = {"stdout": LineBuffer(self.label), "stderr": LineBuffer(self.label)}
        #: The end of its standard error, which may say why it failed to start.
        self.stderr_tail = b""
        #: The seconds that count against the time-out, on the current stage and item.
        self.clock = 0.0
        #: When the current chunk was sent, and when it was first seen running.
        self.sent_at = 0.0
        self.running_at: float | None = None
        #: The seconds for which the worker has not noted its line.
        self.unseen_seconds, self._samples = 0.0, 0
        #: By `perf_counter`, when the worker was asked for, or was last sent a request. For a chunk,
        #: the kernel had then still to pack it, which took `packing_seconds`.
        self.asked_at, self.packing_seconds = time.perf_counter(), 0.0
        self._position, self._position_since = (0, 0, 0), self.status.now()

    def enter(self, phase: Phase) -> None:
        self.phase, self.clock, self.running_at = phase, 0.0, None
        self._position_since, self.unseen_seconds = self.status.now(), 0.0

    @property
    def activity(self) -> Phase:
        """The phase, except that a worker may have a chunk while it is still loading."""
        return Phase.LOADING if self.phase is Phase.BUSY and self.status.is_loading else self.phase

    @property
    def has_left(self) -> bool:
        """Whether the worker has ended its part or died, so that nothing more will come from it."""
        return self.phase in (Phase.DONE, Phase.GONE)

    @property
    def is_outside_run(self) -> bool:
        """Whether the worker has ended the run, or never began it."""
        is_waiting = self.phase is Phase.IDLE and not self.definitions_sent
        return is_waiting or self.phase in (Phase.STARTING, Phase.DONE)

    def current_index(self, chunk: Chunk) -> int:
        """Return the index of the item of ``chunk`` that the worker is on."""
        return min(max(self.status.item, chunk.start), chunk.end - 1)

    def count_wait(self, seconds: float) -> None:
        """Add time that the kernel spent waiting to the clock.

        Imports while loading do not count, and neither does time that a message spent on a network.
        """
        status, now = self.status, self.status.now()
        self.unseen_seconds = (
            self.unseen_seconds + seconds if status.samples == self._samples else 0
        )
        self._samples = status.samples
        if (position := (status.stage, status.item, status.is_loading)) != self._position:
            self._position, self._position_since, self.clock = position, now, 0.0
        elif not (self.activity is Phase.LOADING and status.importing):
            self.clock = min(self.clock + seconds, now - self._position_since)
