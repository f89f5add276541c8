"""What the notebook and a worker say to each other.

    worker    HELLO
    notebook  BEGIN(Begin; definitions)      worker  READY, or REFUSED(Failure; error)
    notebook  CHUNK(Order; definitions, items)  worker  RESULTS(Outcome; results, errors)
    notebook  END                            worker  ENDED(Report)

The notebook sends only to a worker that is waiting for it, so neither can block the other.
During a run a worker may also send DISPLAY, LOG and WARNING.
"""

from __future__ import annotations

import enum
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbpar import system
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers.tracebacks import Frame
from nbpar.watch.budget import Budget

#: A worker that has spent this long on a chunk starts no further item of it.
CHUNK_BUDGET = 0.1


class Kind(enum.IntEnum):
    HELLO = enum.auto()
    BEGIN = enum.auto()
    READY = enum.auto()
    REFUSED = enum.auto()
    CHUNK = enum.auto()
    RESULTS = enum.auto()
    END = enum.auto()
    ENDED = enum.auto()
    DISPLAY = enum.auto()
    LOG = enum.auto()
    WARNING = enum.auto()


class Stage(enum.IntEnum):
    IDLE = 0
    LOADING = 1
    RUNNING = 2
    RETURNING = 3


class Message(NamedTuple):
    kind: int
    body: Any = None
    payloads: Sequence[Payload] = ()


class Begin(NamedTuple):
    context: bytes
    rank: int
    size: int
    ranked: bool
    threads: int
    seed: int | None
    budget: Budget
    starter: int
    isolated: bool  # whether writes to shared arrays stay in the worker
    host: int = 0  # on a cluster, the number of the worker's host


class Order(NamedTuple):
    start: int
    definitions: int  # how many of the payloads are definitions
    snapshots: list[int]  # which items travel in payloads of their own, after the list
    keep_going: bool
    budget: float  # seconds, after which no further item starts


class Failure(NamedTuple):
    """An exception in plain data, which can be shown even if the exception cannot be rebuilt."""

    item: int
    stage: int
    name: str
    text: str
    frames: list[Frame]
    sent: bool  # whether the exception itself is among the payloads


class Outcome(NamedTuple):
    done: int
    seconds: float
    failures: list[Failure]
    chunk_overhead: float  # the part of the seconds that a chunk of any length takes


class Report(NamedTuple):
    mutated: set[str]
    rebound: set[str]
    drawn: set[str]  # captured generators that were used
    shards: dict[tuple[str, int], list[int]]
    items_changed: bool
    stamps: dict[str, Any] | None  # the user's source files in this worker, if there are new ones


def send(channel: system.Channel, message: Message) -> None:
    wire = int(message.kind), message.body, [payload.wire() for payload in message.payloads]
    channel.send(
        pickle.dumps(wire, 5), [h for payload in message.payloads for h in payload.handles]
    )


def receive(channel: system.Channel) -> Message:
    data, handles = channel.receive()
    kind, body, wires = pickle.loads(data)
    return Message(kind, body, [Payload.from_wire(wire, handles) for wire in wires])
