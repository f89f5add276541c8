"""What the notebook and a host's agent say to each other: a kind, and its arguments.

    notebook  lease, message, fields, read, watch, unwatch, give_back, ask
    agent     news, answer, stats, breach, hint, incident
    gate      end, to the agent; gone, to the notebook

A worker is known by a token. Its own messages are those of `runtime.protocol`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import Message

#: How many bytes of a worker's output and messages may wait for the notebook to read them.
UNREAD = 1 << 20


class LeaseRequest(NamedTuple):
    tokens: list[int]
    limits: Options
    #: The host's slots, and how many of them the run will then have.
    slots: int
    taken: int
    environment: dict[str, str | None]
    imported: list[str]
    #: Changes when the notebook reloads a module.
    generation: int


class PageSnapshot(NamedTuple):
    """A worker's page, without its trailing zeros, and the seconds that it has had work to do."""

    page: bytes
    clock: float
    pid: int


class WorkerExit(NamedTuple):
    code: int | None
    failure_text: str = ""
    starved: system.Memory | None = None


class WorkerUpdate(NamedTuple):
    """What has happened to a worker, in the order of the fields."""

    token: int
    look: PageSnapshot | None
    stdout: bytes = b""
    stderr: bytes = b""
    message: bytes | None = None
    #: It could not be started, or sent its data.
    error: NbparError | None = None
    ending: WorkerExit | None = None

    @property
    def size(self) -> int:
        return len(self.stdout) + len(self.stderr) + len(self.message or b"")


def flatten(message: Message) -> tuple[Any, list[system.Handle], list[int]]:
    """A message as plain data, and its segments with their sizes."""
    wire, handles = message.wire()
    return wire, handles, [size for payload in message.payloads for size in payload.segments]
