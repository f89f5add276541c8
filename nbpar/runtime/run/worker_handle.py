"""One rank's place in a run, and the worker that currently fills it."""

from __future__ import annotations

import enum

from nbpar.runtime.common.status_page import CANCEL, IMPORTING, ITEM, STAGE
from nbpar.runtime.pool.local import Worker

from .chunking import Chunk
from .lines import Lines


class State(enum.Enum):
    STARTING = "starting"
    LOADING = "loading"
    IDLE = "idle"
    BUSY = "running"
    ENDING = "finishing"
    DONE = "done"
    GONE = "gone"


class WorkerHandle:
    def __init__(self, rank: int, worker: Worker, title: str | None = None) -> None:
        self.rank = rank
        self.label = f"[{title or f'rank {rank}'}] "
        self.title = title or f"worker {rank}"
        worker.rank = None if title else rank
        self.chunks_done = 0
        self.worker = worker
        self.state = State.STARTING
        self.chunk: Chunk | None = None
        #: What must stay alive until the worker has opened the chunk.
        self.keep: object = None
        #: How many of the run's definitions the worker has.
        self.defined = 0
        self.streams = [
            ("stdout", worker.child.stdout, Lines(self.label)),
            ("stderr", worker.child.stderr, Lines(self.label)),
        ]
        self.last_words = b""
        #: The worker's private memory before this run, as far as it is known.
        self.private_before = 0
        #: Seconds spent on the current stage and item.
        self.clock = 0.0
        #: When the current chunk was sent, and when it was first seen running.
        self.sent_at = 0.0
        self.running_at: float | None = None
        self._mark = (0, 0)
        self._marked_at = worker.status.now()
        worker.status.fields[CANCEL] = 0

    def enter(self, state: State) -> None:
        self.state, self.clock, self.running_at = state, 0.0, None
        self._marked_at = self.worker.status.now()

    def item(self, chunk: Chunk) -> int:
        return min(max(self.worker.status.fields[ITEM], chunk.start), chunk.end - 1)

    def observe(self, seconds: float) -> None:
        """Count time that the notebook spent waiting.

        Imports on loading do not count, nor time that did not pass for the worker: a network's.
        """
        fields, now = self.worker.status.fields, self.worker.status.now()
        if (mark := (fields[STAGE], fields[ITEM])) != self._mark:
            self._mark, self._marked_at, self.clock = mark, now, 0.0
        elif not (self.state is State.LOADING and fields[IMPORTING]):
            self.clock = min(self.clock + seconds, now - self._marked_at)
