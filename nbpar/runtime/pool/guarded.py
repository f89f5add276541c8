"""This module defines what the guards know of a run, and how they report a breach to it."""

import abc
import enum
from typing import NamedTuple

from nbpar import system
from nbpar.runtime.common.options import Options
from .worker import Worker


class ProcessBreach(NamedTuple):
    """A run had too many processes, or they were nested too deeply."""

    rank: int
    limit: int
    too_deep: bool
    #: The run's process tree, drawn as text.
    tree: str


class Culprit(enum.Enum):
    """This says what took the memory."""

    WORKER = enum.auto()
    RESULTS = enum.auto()
    KERNEL = enum.auto()
    OTHER_PROGRAMS = enum.auto()


class MemoryBreach(NamedTuple):
    """A run used more memory than it may have, or than was left."""

    #: The worker that grew most, or None if no worker is to blame.
    rank: int | None
    used: int
    memory: system.Memory
    #: The culprit's bytes before the run and now, and a worker's number of child processes.
    before: int = 0
    now: int = 0
    children: int = 0
    culprit: Culprit = Culprit.WORKER
    #: Any rank on the machine that is short of memory, by which a cluster's host can be named.
    local_rank: int | None = None


#: A breach is plain data, because the monitor that finds it may be on another machine.
Breach = ProcessBreach | MemoryBreach


class GuardedRun(abc.ABC):
    """This is a run as the guards see it, or on a cluster one host's part of a run."""

    options: Options
    peak_memory = 0

    @abc.abstractmethod
    def workers_by_rank(self) -> dict[int, Worker]:
        """Return the latest worker of each rank, even if it has died."""

    @abc.abstractmethod
    def shared_bytes(self) -> int:
        """Return the size of the segments that were sent to the workers."""

    def result_bytes(self) -> int:
        """Return the size of the results that the caller is holding for the end of the run."""
        return 0

    @property
    def done(self) -> int:
        """The items that have finished. A host of a cluster does not know them."""
        return 0

    @property
    def seconds_left(self) -> float | None:
        """The time until the run ends, if that can be told."""
        return None

    @abc.abstractmethod
    def on_breach(self, breach: Breach) -> None:
        """Stop the run. This may be called from any thread, and more than once."""

    def note_memory(self, used: int) -> None:
        self.peak_memory = max(self.peak_memory, used)

    def local_workers(self) -> dict[int, Worker]:
        return {rank: w for rank, w in self.workers_by_rank().items() if w.host is None}
