"""A run gets its workers through this interface. `LocalPool` and `Cluster` implement it."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from nbpar import system
from nbpar.runtime.common.hooks import Rendezvous
from nbpar.runtime.common.options import Options
from .guarded import GuardedRun
from .worker import Host, Worker


class Backend(Protocol):
    """This is a source of workers. A run has sole use of a worker until it returns it."""

    #: Whether the workers are on other machines, so that they can share no memory with the kernel.
    remote: bool
    leased: set[Worker]

    @abc.abstractmethod
    def size_for(self, wanted: int, fewest: int, options: Options) -> int:
        """Return how many workers a run can have. Raise if there is no room for the ``fewest``."""

    @abc.abstractmethod
    def lease(self, count: int, options: Options, into: list[Worker]) -> None:
        """Append workers to ``into``. An interrupt could lose a list that was returned.

        A run that has lost a host may get fewer than it asks for, but is never left with none.
        """

    @abc.abstractmethod
    def give_back(self, workers: Sequence[Worker]) -> None:
        """Keep these workers warm for later runs."""

    @abc.abstractmethod
    def kill(self, workers: Sequence[Worker], *, orphans: bool = False) -> None:
        """End workers and their descendants, and with ``orphans`` the orphans that they left.

        A worker that is waiting for a message exits as Python does. Any other is killed at once.
        """

    @abc.abstractmethod
    def waiter(self, sources: Sequence[Any]) -> Callable[[float], list[Any]]:
        """Return a function of a time-out, which waits for these streams and returns the ready."""

    @abc.abstractmethod
    def memory(self, host: Host | None) -> system.Memory:
        """Return how much memory the workers' machine has left."""

    @abc.abstractmethod
    def rendezvous(self, workers: Sequence[Worker], cleanup: contextlib.ExitStack) -> Rendezvous:
        """Reserve a port on the first worker's host, at least until ``cleanup`` unwinds."""

    # The rest matters only for workers on other machines.

    def hosts_lacking(self, path: str, content: bytes) -> list[str]:
        """Return the names of the hosts that do not see this file."""
        return []

    def watch(self, run: GuardedRun, hint: Callable[[str], None]) -> None:
        """Apply the guards to the run's workers that the kernel's own monitor cannot see."""
        return

    def unwatch(self, run: GuardedRun) -> None:
        """Undo `watch`."""
        return
