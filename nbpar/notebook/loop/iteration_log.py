"""A worker sends back a log for each iteration: the values that it recorded, and events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, NamedTuple

from .errors import CannotSplit
from .tracking.early_reads import EarlyRead
from .tracking.object_state import Patch


@dataclass(slots=True)
class LogEvent:
    """This is an entry of a log that the kernel acts on, instead of passing it to its program."""

    #: This is one of `output.KINDS`, or "raise", "bind" (some variables), "mark" (a position) or
    #: "failed" (why the iteration is left out, and whether that took its worker down).
    kind: str
    body: Any

    def __reduce__(self) -> Any:
        return LogEvent, (self.kind, self.body)


def bodies(entries: list[Any]) -> list[Any]:
    """Return the entries with each event replaced by its body."""
    return [entry.body if type(entry) is LogEvent else entry for entry in entries]


@dataclass(slots=True)
class IterationLog:
    """This is a log that has more than entries. For speed, all others are plain lists."""

    entries: list[Any] = field(default_factory=list)
    #: These are the changes to the item, each with the position from which it applies.
    patches: list[tuple[int, Patch]] = field(default_factory=list)
    early_reads: list[EarlyRead] = field(default_factory=list)
    #: This gives the position and line of each entry that the worker went on using.
    still_used: dict[int, int] = field(default_factory=dict)
    #: Only the worker knows whether the iteration ended the loop, and where its entries end.
    last: bool = False
    end: int = 0

    def __reduce__(self) -> Any:
        return IterationLog, (self.entries, self.patches, self.early_reads, self.still_used)

    def held(self) -> list[Any]:
        """Return the entries, and then the members and attributes that the patches set."""
        return self.entries + [part for _, patch in self.patches for part in patch[1:3]]

    def cut(self, chunk_log: list[Any], start: int) -> IterationLog | list[Any]:
        """Return this iteration's part of the chunk's log, with positions from ``start``."""
        entries = chunk_log[start : self.end]
        if not (self.patches or self.early_reads or self.still_used):
            return entries
        patches = [(at - start, patch) for at, patch in self.patches]
        still_used = {at - start: line for at, line in self.still_used.items()}
        return IterationLog(entries, patches, self.early_reads, still_used)


class CopyStates(NamedTuple):
    """These are digests of a worker's copies, as they arrived and at each end of a chunk."""

    initial: bytes
    start: bytes
    end: bytes
    #: This is set if the worker repeated the iteration before the chunk.
    repeated: bool


class ChunkResult(NamedTuple):
    """This is all that a chunk's iterations recorded. It travels as the first item's result."""

    worker: int
    caches: set[str]
    cannot_split: CannotSplit | None
    done: int = 0
    #: If the iterations recorded only simple values, they are here end to end, and `logs` is None.
    values: Sequence[Any] = ()
    logs: list[Any] | None = None
    #: These say whether a log may hold more than values, and whether the last one ends the loop.
    has_events: bool = False
    ends: bool = False
    #: These are the small ones among the last iteration's temporaries.
    small_values: dict[str, Any] | None = None
    #: This gives the path, the use and the iteration for each file that was opened.
    opened: Sequence[tuple[str, int, int]] = ()
    copy_states: CopyStates | None = None


@dataclass
class Drained(SimpleNamespace):
    """This stands in for an iterator: it has the items, and the exception that cut them short."""

    items: list[Any] = field(default_factory=list)
    error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from self.items
        if self.error:
            raise self.error
