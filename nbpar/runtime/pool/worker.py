"""This module defines the kernel's records of a worker process and of its host."""

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from nbpar import system
from nbpar.runtime.common import protocol
from nbpar.runtime.common.state import process_key
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.sync.staleness import Stamp
from nbpar.watch.stats import HostStats

#: The kernel waits this many seconds for workers to end. The launcher sees to any that need longer.
_EXIT_WAIT = 1.0


class Host:
    """This is a machine of a cluster."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        #: Hosts are numbered from 1, because 0 stands for the kernel's machine.
        self.number = number
        self.lost = False
        #: The latest figures from the host's monitor.
        self.host_stats: HostStats | None = None
        #: By the run's number, the bytes that each run uses on the host.
        self.used: dict[int, int] = {}
        #: By pid, the state of the host's memory when the system killed a worker for lack of it.
        self.out_of_memory: dict[int, system.Memory] = {}


@dataclass(eq=False)
class Worker:
    """This is one worker process. It may serve many runs, one after another."""

    child: system.Child
    launcher: system.Launcher
    #: The pool retires the workers of older generations, whose modules are out of date.
    generation: int
    status: StatusPage
    #: Whether its HELLO message has arrived.
    greeted: bool = False
    #: Whether it has never been leased, and whether it was leased for a `Process`.
    is_unused: bool = True
    is_for_process: bool = False
    #: It has been told to import these ahead of need.
    libraries: set[str] = field(default_factory=set)
    #: Whether every run has left it as good as new.
    is_clean: bool = True
    #: Its number in its latest run. It is None if the worker stands for a `Process`.
    rank: int | None = None
    #: What messages call it, such as "worker 2".
    title: str = "worker"
    #: Its private memory before its latest run, as far as the monitor knows.
    private_before: int = 0
    #: By path, the user's source files as they were when it imported them.
    stamps: dict[str, Stamp] = field(default_factory=dict)
    #: The keys of the values that it holds.
    held: frozenset[str] = frozenset()
    #: This is None on the kernel's machine.
    host: Host | None = None

    @property
    def key(self) -> int:
        return process_key(self.host.number if self.host else 0, self.child.pid)

    @property
    def lost(self) -> bool:
        """Whether it went down with its host, through no fault of its item."""
        return bool(self.host and self.host.lost)

    def join_run(self, rank: int, title: str | None = None) -> None:
        """Reset what an earlier run left here. Only a `Process` has a ``title`` of its own."""
        self.rank, self.title = None if title else rank, title or f"worker {rank}"
        self.private_before = self.status.cancelled = self.status.is_loading = 0

    def note_report(self, report: protocol.FinalReport) -> None:
        """Take in what it has reported at the end of a run."""
        self.stamps = {**(report.stamps or {}), **self.stamps}
        self.is_clean &= report.is_clean
        self.held = report.held

    def send(self, message: protocol.Message) -> None:
        protocol.send(self.child.channel, message)

    def notify(self, modules: Sequence[str] = ()) -> None:
        """Tell an idle worker which values to go on holding, and which libraries to import."""
        with contextlib.suppress(EOFError):  # The next lease finds that it has died.
            self.send(protocol.Message(protocol.Kind.NOTICE, protocol.Notice(self.held, modules)))

    def receive(self) -> protocol.Message:
        return protocol.receive(self.child.channel)


def close_when_ended(workers: Sequence[Worker]) -> None:
    """Wait a moment for local workers that were told to end, and close the links to them."""
    # A worker that the template has yet to fork has run nothing, so there is no need to wait.
    living = [worker.child for worker in workers if worker.greeted and worker.launcher.alive()]
    deadline = time.monotonic() + _EXIT_WAIT
    while any(child.running() for child in living) and time.monotonic() < deadline:
        time.sleep(0.001)
    for worker in workers:
        worker.child.close()
