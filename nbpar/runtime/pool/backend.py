"""The seam between a run and workers on other machines. `nbpar.cluster` is its other side."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from nbpar import system
    from nbpar.runtime.common.options import Options
    from nbpar.runtime.monitor.monitor import HostStats

    from .local import Worker


class Rendezvous(NamedTuple):
    """Where the ranks of a run find each other."""

    port: int
    #: By rank, the address of its host, and the host's number. The port is on rank 0's.
    addresses: list[str]
    hosts: list[int]


class Host:
    """A machine other than the notebook's."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        #: Above 0, which stands for the notebook's machine.
        self.number = number
        self.lost = False
        #: What its monitor saw last.
        self.host_stats: HostStats | None = None
        #: By run, the memory that it uses there.
        self.used: dict[int, int] = {}
        #: By worker, the memory that had run out when the system killed it.
        self.starved: dict[int, system.Memory] = {}


class Backend(abc.ABC):
    """Stands in for the pool, whose methods the first four are."""

    leased: set[Worker]

    @abc.abstractmethod
    def lease(
        self, count: int, options: Options, into: list[Worker], *, fresh: bool = False
    ) -> None:
        """A map that has lost a host may get fewer than it asks for, but is never left with none."""

    @abc.abstractmethod
    def give_back(self, workers: Sequence[Worker]) -> None: ...

    @abc.abstractmethod
    def kill(self, workers: Sequence[Worker], *, strays: bool = False) -> None: ...

    @abc.abstractmethod
    def wait(self, sources: Iterable[Any], timeout: float) -> list[Any]: ...

    @abc.abstractmethod
    def fit(self, size: int, *, ranked: bool) -> int:
        """How many workers a run will have that wants ``size``. Ranks get them all, or an error."""

    @abc.abstractmethod
    def watch(self, run: Any) -> None:
        """Have the hosts apply the guards to a run's workers."""

    @abc.abstractmethod
    def unwatch(self, run: Any) -> None: ...

    @abc.abstractmethod
    def memory(self, host: Host) -> system.Memory: ...

    @abc.abstractmethod
    def hosts_lacking(self, path: str, content: bytes) -> list[str]:
        """The names of the hosts that do not see this file."""

    @abc.abstractmethod
    def meeting(self, workers: Sequence[Worker]) -> Rendezvous:
        """Reserve a port on the first worker's host."""
