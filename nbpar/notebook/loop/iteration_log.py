"""What a worker sends back for its iterations: values, with events between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .tracking.early_reads import EarlyRead
from .tracking.object_state import Patch


class CannotSplit(Exception):
    """Found at run time: a reason why the iterations from here on cannot be split."""

    def __init__(
        self, name: str, problem: str, remedy: str = "", refuse: bool = False, line: int = 0
    ) -> None:
        super().__init__(name, problem, remedy, refuse, line)
        self.name, self.problem, self.remedy, self.line = name, problem, remedy, line
        #: Otherwise the loop may be sound, and is run in the notebook.
        self.refuse = refuse


class Conflict(Exception):
    """Found in the notebook, too late to go on serially. The loop is undone and refused."""

    def __init__(self, problem: str, remedy: str, line: int = 0) -> None:
        self.problem, self.remedy, self.line = problem, remedy, line


@dataclass(slots=True)
class LogEvent:
    """``kind`` is "stdout", "stderr", "display", "log", "raise", "lend" or "mark"."""

    kind: str
    body: Any

    def __reduce__(self) -> Any:
        return LogEvent, (self.kind, self.body)


def bodies(log: list[Any]) -> list[Any]:
    return [entry.body if type(entry) is LogEvent else entry for entry in log]


@dataclass(slots=True)
class IterationLog:
    """An iteration with more to tell than values. The others are plain lists."""

    entries: list[Any] = field(default_factory=list)
    #: Changes to the item, each with the position from which it applies.
    patches: list[tuple[int, Patch]] = field(default_factory=list)
    early_reads: list[EarlyRead] = field(default_factory=list)
    #: The position and line of each entry that the worker went on using.
    still_used: dict[int, int] = field(default_factory=dict)
    #: In the worker: whether it ended the loop, by `break` or an exception, and where it ended.
    last: bool = False
    end: int = 0

    def __reduce__(self) -> Any:
        return IterationLog, (self.entries, self.patches, self.early_reads, self.still_used)

    def cut(self, log: list[Any], start: int) -> IterationLog | list[Any]:
        """Its part of the chunk's tape, with the positions counted from ``start``."""
        entries = log[start : self.end]
        if not (self.patches or self.early_reads or self.still_used):
            return entries
        patches = [(at - start, patch) for at, patch in self.patches]
        still_used = {at - start: line for at, line in self.still_used.items()}
        return IterationLog(entries, patches, self.early_reads, still_used)


class ChunkResult(NamedTuple):
    """A chunk's results, which travel in the place of its first."""

    worker: int
    caches: set[str]
    cannot_split: CannotSplit | None
    done: int = 0
    #: All the iterations' values end to end, if that is all there is. Or else a tape for each.
    values: Sequence[Any] = ()
    logs: list[Any] | None = None
    #: Whether a tape may hold more than values, and whether the last one ends the loop.
    has_events: bool = False
    ends: bool = False
    #: Those of the last iteration's temporaries that are small.
    small_values: dict[str, Any] | None = None
    #: Each file that was opened: its path, how, and in which iteration.
    opened: Sequence[tuple[str, int, int]] = ()


@dataclass
class Drained:
    """An iterator's items, and the exception that cut them short."""

    items: list[Any]
    error: Exception | None = None

    def __iter__(self) -> Iterator[Any]:
        yield from self.items
        if self.error:
            raise self.error


def drain(value: Any) -> Any:
    """For an argument that is only iterated over, and could not travel as it is."""
    if not isinstance(value, Iterator):
        return value
    drained = Drained([])
    try:
        drained.items.extend(value)
    except Exception as error:
        drained.error = error
    return drained
