"""This module defines the packets between the kernel and a host. Each is a kind and its arguments.

    kernel to agent        lease, message, status, read, watch, unwatch, give_back, ask
    agent to kernel        updates, answer, stats, breach, hint, incident
    from the Dask worker   end, to the agent; gone, to the kernel

A token identifies a worker. Its own messages (`runtime.common.protocol`) travel inside packets.
"""

from typing import Any, NamedTuple

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import Message

#: This many bytes of a worker's output and messages may wait for the kernel to read them.
MAX_UNREAD = 1 << 20


class HostIdentity(NamedTuple):
    """This identifies a host. Dask workers that agree on all of it are one host."""

    name: str
    address: str
    #: This is the cgroup, since two batch jobs on one node each have their own part of the node.
    allocation: str


class LeaseRequest(NamedTuple):
    """This is the kernel's request for one worker for each token."""

    tokens: list[int]
    limits: Options
    #: These are the host's slots, and how many of them the run will then have.
    slots: int
    taken: int
    environment: dict[str, str | None]
    imported: list[str]
    #: This changes when the kernel reloads a module.
    generation: int


class PageSnapshot(NamedTuple):
    """This is a status page without its trailing zeros, and the seconds that its worker worked."""

    page: bytes
    clock: float
    pid: int


class WorkerExit(NamedTuple):
    """This says how a worker ended, with the host's memory if it was killed for lack of that."""

    code: int | None
    failure_text: str = ""
    out_of_memory: system.Memory | None = None


class WorkerUpdate(NamedTuple):
    """This says what has happened to a worker, in the order of the fields."""

    token: int
    snapshot: PageSnapshot | None = None
    stdout: bytes = b""
    stderr: bytes = b""
    message: bytes | None = None
    #: This says why the worker could not be started, or why its data could not be delivered.
    error: NbparError | None = None
    exit: WorkerExit | None = None

    @property
    def size(self) -> int:
        return len(self.stdout) + len(self.stderr) + len(self.message or b"")


def flatten(message: Message) -> tuple[Any, list[system.Handle], list[int]]:
    """Return a message as plain data, its handles, and the sizes of those that are segments."""
    wire, handles = message.wire()
    return wire, handles, [size for payload in message.payloads for size in payload.segments]
