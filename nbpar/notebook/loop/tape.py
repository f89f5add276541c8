"""What a worker sends back for one iteration: values, with events between them."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .patches import Patch
from .peeks import Peek


class Obstacle(Exception):
    """Found at run time: a reason why the iterations from here on cannot be split."""

    def __init__(self, name: str, problem: str, remedy: str, refuse: bool, line: int = 0) -> None:
        super().__init__(name, problem, remedy, refuse, line)
        self.name, self.problem, self.remedy, self.line = name, problem, remedy, line
        #: Otherwise the loop may be sound, and is run in the notebook.
        self.refuse = refuse


@dataclass(slots=True)
class Event:
    """``kind`` is "stdout", "stderr", "display", "log", "raise", "lend" or "mark"."""

    kind: str
    body: Any

    def __reduce__(self) -> Any:
        return Event, (self.kind, self.body)


@dataclass(slots=True)
class Record:
    """An iteration with more to tell than values. The others are plain lists."""

    entries: list[Any]
    #: Whether it ended the loop, by `break` or by an exception.
    last: bool = False
    patches: list[Patch] = field(default_factory=list)
    peeks: list[Peek] = field(default_factory=list)
    #: The position and line of each entry that the worker went on using.
    exposed: dict[int, int] = field(default_factory=dict)


class Seal(NamedTuple):
    """Wraps the first result of a chunk."""

    first: Any
    worker: int
    #: Which of the worker's chunks this is, and the last after which it found nothing changed.
    number: int
    checked: int
    obstacle: Obstacle | None
    #: Whether any of the chunk's results is a `Record`, and whether one is a last.
    eventful: bool
    ends: bool
    caches: set[str]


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
