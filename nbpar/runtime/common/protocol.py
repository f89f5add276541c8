"""These are the messages between the kernel and a worker. Each line is a request and its reply.

    kernel                                   worker
                                             HELLO
    BEGIN(Begin; definitions)                READY(seconds), or REFUSED(Failure; error)
    CHUNK(ChunkHeader; definitions, items)   RESULTS(ChunkOutcome; results, errors)
    QUESTION(; definitions, question)        ANSWER(; answer)
    END                                      ENDED(FinalReport)

READY has the seconds that the worker took to prepare itself, and to load the definitions.
In a short run, one CHUNK can do the work of BEGIN and END too, and RESULTS that of their replies.
A message's body is before the semicolon, and its payloads are after it. The kernel sends only to a
worker that is waiting for it, so neither can block the other. During a run, a worker may also send
DISPLAY, LOG and WARNING, which get no reply. It may also send NEED, with a `Need` and its
arguments, and then waits for the kernel's SUPPLY. Between runs, the kernel may send a NOTICE, which
gets no reply either.
"""

import enum
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from nbpar import system
from nbpar.transfer.payload import Payload
from nbpar.transfer.reducers.tracebacks import Frame
from nbpar.watch.budget import Budget

#: By file and line, a checksum of what each of the first `shard` calls there was given.
ShardChecksums = dict[tuple[str, int], list[int]]
#: By a function's file, line and name: its calls, its seconds, and those without the functions of
#: the user's that it has called.
Profile = dict[tuple[str, int, str], tuple[int, float, float]]


class Kind(enum.IntEnum):
    """This says what a message is for. A request shares its line with its replies."""

    HELLO = 1
    BEGIN, READY, REFUSED = 2, 3, 4
    CHUNK, RESULTS = 5, 6
    QUESTION, ANSWER = 7, 8
    END, ENDED = 9, 10
    DISPLAY, LOG, WARNING = 11, 12, 13
    NEED, SUPPLY = 14, 15
    NOTICE = 16


class Need(enum.Enum):
    """This is what a worker can ask of the kernel. `sync.supplier` has the arguments."""

    #: These are the description of a library's state, some of its values, and a warning about it.
    DESCRIPTION, VALUES, WARNING = range(3)
    #: These are a set-up, one of the notebook's variables, and the names of all of them.
    SETUP, NAME, NAMES = 3, 4, 5
    #: This is a value that the worker will hold (`transfer.held`).
    HELD = 6


OUTPUT_KINDS = (Kind.DISPLAY, Kind.LOG, Kind.WARNING)


class Message(NamedTuple):
    """A message has a body of plain data, and payloads that hold the user's objects."""

    kind: int
    body: Any = None
    payloads: Sequence[Payload] = ()

    def wire(self) -> tuple[Any, list[system.Handle]]:
        """Return the message as plain data, and the handles that must travel beside it."""
        data = int(self.kind), self.body, [payload.wire() for payload in self.payloads]
        return data, [handle for payload in self.payloads for handle in payload.handles]

    @classmethod
    def from_wire(cls, data: Any, handles: list[system.Handle]) -> "Message":
        kind, body, payloads = data
        return cls(kind, body, [Payload.from_wire(payload, handles) for payload in payloads])


class Display(NamedTuple):
    """This is the body of a DISPLAY message, with the arguments of IPython's `display`."""

    data: dict[str, Any]
    metadata: dict[str, Any]
    display_id: str | None = None
    #: Whether it replaces the displays that have this id.
    update: bool = False


class RankInfo(NamedTuple):
    """This says where the running code stands among the workers of its run."""

    rank: int = 0
    world_size: int = 1
    #: The number of workers in the run. In a map this exceeds `world_size`, which is 1 there.
    siblings: int = 1
    #: On a cluster, the number of this worker's host. The kernel's machine is 0.
    host: int = 0
    #: In a map, the places by which this worker's order of the GPUs is rotated.
    gpu_shift: int = 0


class Begin(NamedTuple):
    """This is what a worker needs to know at the start of a run."""

    #: The kernel's `ProcessState`, pickled once for all the workers.
    process_state: bytes
    #: The worker's number in the run, and the rank that its code sees.
    number: int
    rank: RankInfo
    threads: int
    seed: int | None
    #: With no ``seed``, a seed for each generator that the notebook has seeded, by its name.
    notebook_seeds: dict[str, int]
    #: Whether the notebook's random generators get a separate stream in each worker or item.
    split_generators: bool
    budget: Budget
    kernel_pid: int
    #: Whether writes to `nbpar.share`'s arrays stay in the worker.
    isolated: bool
    profile: bool
    #: The keys of the values that the worker may go on holding.
    held: frozenset[str]


class Notice(NamedTuple):
    """This tells an idle worker what to do while it waits."""

    #: It drops the held values that do not have one of these keys.
    held: frozenset[str]
    #: It imports these libraries.
    modules: Sequence[str] = ()


class ChunkHeader(NamedTuple):
    """This says how to read and run a chunk of items."""

    start: int
    #: How many of the payloads are definitions. The list of items comes next.
    definitions: int
    #: The positions of the items that follow the list in payloads of their own.
    snapshots: list[int]
    #: Whether to go on to the next item after one has failed.
    keep_going: bool
    #: After this many seconds, the worker starts no further item.
    time_limit: float
    #: How many items each call takes as a list, or None if a call takes one item.
    batch_size: int | None
    #: How often the chunk's first item has failed before.
    tries: int = 0
    #: This is given if the worker has yet to begin the run. The definitions for that come first.
    begin: Begin | None = None
    #: Whether the worker may end its part in the run after this chunk.
    may_end: bool = False


class Failure(NamedTuple):
    """This is an exception as plain data, which can be shown even if it cannot be rebuilt."""

    #: The item's index, or -1 if the run's definitions failed to load.
    item: int
    stage: int
    name: str
    text: str
    frames: list[Frame]
    #: Whether the exception itself is among the payloads.
    sent: bool


class Draw(NamedTuple):
    """This says that an item has drawn from a generator which the notebook seeded."""

    item: int
    name: str
    #: Whether the numbers are the same in every run, and whether the item set a seed itself.
    repeats: bool
    has_own_seed: bool


class ChunkOutcome(NamedTuple):
    """This says how many of a chunk's items were run, how long they took, and which failed."""

    done: int
    seconds: float
    failures: list[Failure]
    #: The part of the seconds that a chunk of any length takes.
    chunk_overhead: float
    #: The part of the seconds that went into unpickling the items and pickling the results.
    transfer_seconds: float = 0.0
    #: Whether the worker's CUDA context has failed, so that it can run nothing more.
    gpu_failed: bool = False
    #: Each is this worker's earliest draw so far from one generator.
    draws: Sequence[Draw] = ()
    #: The seconds of imports, of unpickling the items, of the calls, and the calls' CPU time.
    import_seconds: float = 0.0
    unpacking_seconds: float = 0.0
    call_seconds: float = 0.0
    cpu_seconds: float = 0.0
    #: The seconds and the index of each of the slowest items.
    slowest: Sequence[tuple[float, int]] = ()
    profile: Profile | None = None
    #: If the chunk began the run, these are the seconds that READY would have had.
    begin_seconds: tuple[float, float] | None = None
    #: If the worker has ended its part in the run, this is its report and the seconds that it took.
    report: "FinalReport | None" = None
    end_seconds: float = 0.0


class FinalReport(NamedTuple):
    """This is what a worker found out about a run that the kernel may need to warn of."""

    #: The names of the variables that were changed in place, and of those that were reassigned.
    mutated: set[str]
    rebound: set[str]
    #: The names of the notebook's random generators that were used.
    used_generators: set[str]
    shard_checksums: ShardChecksums
    items_changed: bool
    #: The user's source files that this worker has imported, if there are new ones.
    stamps: dict[str, Any] | None = None
    #: By name, the versions of the installed packages that it has imported, if there are new ones.
    versions: dict[str, str | None] | None = None
    #: Whether the worker is as good as new. If not, no other run may have it.
    is_clean: bool = True
    #: The keys of the values that it holds.
    held: frozenset[str] = frozenset()


def send(channel: system.Channel, message: Message) -> None:
    data, handles = message.wire()
    channel.send(pickle.dumps(data, 5), handles)


def receive(channel: system.Channel) -> Message:
    data, handles = channel.receive()
    return Message.from_wire(pickle.loads(data), handles)
