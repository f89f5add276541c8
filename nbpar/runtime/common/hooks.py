"""This module defines the two ways in which a feature can take part in a worker's run."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

from nbpar.transfer.code.variables import Variable
from nbpar.transfer.sender import Sender
from nbpar.transfer.worker_globals import WorkerGlobals
from .status_page import StatusPage


class TaskHooks:
    """This is the base class for a task's function that must do more than be called.

    Only `variables` runs in the kernel. The defaults do nothing.
    """

    #: Whether to warn when a worker changes the notebook's variables. Turn it off if a worker is
    #: meant to keep state, or if the function looks for changes itself.
    warns_of_lost_writes = True
    #: Whether writes to `nbpar.share`'s arrays stay in the worker.
    isolated = False
    #: This is set before the first item. Its ``item`` is the current item's index.
    status: StatusPage

    @property
    def chunk_overhead(self) -> float:
        """The seconds that `finish_chunk` takes. The scheduler makes chunks much longer."""
        return 0.0

    def variables(self, sender: Sender) -> list[Variable]:
        """Return the notebook's variables that must travel with the function."""
        return []

    def start_run(self, notebook: WorkerGlobals) -> None:
        """Prepare for the first item. Put what must be undone on `STATE.run.cleanup`."""

    def start_chunk(self, start: int) -> Callable[[Any], Any] | None:
        """Return what to call on the items from index ``start`` on, if not the function itself."""
        return None

    def finish_chunk(self, results: list[Any]) -> None:
        """Look at a chunk's results before they are sent. They may still be changed."""

    def answer(self, question: Any) -> Any:
        """Return the answer to a question that the kernel asked with `WorkerDriver.ask`."""


def hooks_of(function: object) -> TaskHooks:
    return function if isinstance(function, TaskHooks) else TaskHooks()


class Rendezvous(NamedTuple):
    """This says where the ranks of a run can connect to each other."""

    #: The port is on the host of rank 0.
    port: int
    #: By rank, the address of its host, and that host's number.
    addresses: list[str]
    hosts: list[int]


class RankWrapper(abc.ABC):
    """This is code that runs around each rank's call, as `--ddp` and `--keep` need."""

    def prepared(self, rendezvous: Callable[[], Rendezvous]) -> RankWrapper:
        """Return what to send to the ranks. The kernel calls this once the workers are known."""
        return self

    @abc.abstractmethod
    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        """Return ``function(rank)``. ``cleanup`` unwinds when every rank has finished."""
