"""What the notebook and a host's agent say to each other: a kind, and its arguments.

    notebook  lease, message, fields, read, watch, unwatch, give_back, ask
    agent     news, answer, sight, breach, hint, incident
    gate      end, to the agent; gone, to the notebook

A worker is known by a token. Its own messages are those of `runtime.protocol`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import Message
from nbpar.transfer import Parcel

#: How many bytes of a worker's output and messages may wait for the notebook to read them.
UNREAD = 1 << 20


class Lease(NamedTuple):
    tokens: list[int]
    limits: Options
    #: The host's slots, and how many of them the run will then have.
    slots: int
    taken: int
    environment: dict[str, str | None]
    imported: list[str]
    #: Changes when the notebook reloads a module.
    generation: int


class Look(NamedTuple):
    """A worker's page, without its trailing zeros, and the seconds that it has had work to do."""

    page: bytes
    clock: float
    pid: int


class Ending(NamedTuple):
    code: int | None
    complaint: str = ""
    starved: system.Memory | None = None


class News(NamedTuple):
    """What has happened to a worker, in the order of the fields."""

    token: int
    look: Look | None
    stdout: bytes = b""
    stderr: bytes = b""
    message: bytes | None = None
    #: It could not be started, or sent its data.
    error: NbparError | None = None
    ending: Ending | None = None

    @property
    def size(self) -> int:
        return len(self.stdout) + len(self.stderr) + len(self.message or b"")


def flatten(message: Message) -> tuple[Any, list[system.Handle], list[int]]:
    """A message as plain data, and its segments with their sizes."""
    handles = [handle for parcel in message.parcels for handle in parcel.handles]
    sizes = [size for parcel in message.parcels for size in parcel.segments]
    wire = int(message.kind), message.body, [parcel.wire() for parcel in message.parcels]
    return wire, handles, sizes


def restore(wire: Any, handles: list[system.Handle]) -> Message:
    kind, body, parcels = wire
    return Message(kind, body, [Parcel.from_wire(parcel, handles) for parcel in parcels])
