"""What the notebook sends a worker besides items, and the worker's reply."""

from __future__ import annotations

import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from .tape import Obstacle


@dataclass
class Program:
    code: types.CodeType
    #: The notebook's names that travel, and those that must not: a worker's would be stale.
    sent: list[str]
    absent: frozenset[str]
    private: frozenset[str]
    #: Temporaries that stay in the worker, and those that pass to the notebook partway.
    temporaries: tuple[str, ...]
    passing: tuple[str, ...]
    doubtful: frozenset[str]
    #: By line of the notebook's that more work follows: the temporaries which that work reads.
    later: dict[int, tuple[str, ...]]
    #: Carried names that are written before the workers' part is over.
    late: frozenset[str]
    #: Whether the notebook's part may change what it is sent, and whether it can `break`.
    deep: bool
    breaks: bool
    #: The line of the notebook's last statement.
    last_line: int


class Question(NamedTuple):
    """Asked in place of an item when the loop is over."""

    #: For each name, the last iteration that counts.
    limits: dict[str, int]
    #: Whether to send the values, or only to say which iteration last set each.
    values: bool = False
    #: The first iteration whose item the notebook still has, and those whose tapes it has.
    items_from: int = 0
    tapes: frozenset[int] = frozenset()


class Answer(NamedTuple):
    worker: int
    checked: int
    obstacle: Obstacle | None
    caches: set[str]
    found: dict[str, Any]
