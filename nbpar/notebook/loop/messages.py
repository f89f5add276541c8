"""What the notebook sends a worker besides items, and the worker's reply."""

from __future__ import annotations

import types
from typing import Any, NamedTuple


class WorkerProgram(NamedTuple):
    code: types.CodeType
    #: The notebook's names that travel, and those that must not: a worker's would be stale.
    sent: tuple[str, ...]
    absent: frozenset[str]
    private: frozenset[str]
    #: The names that the loop sets, and the notebook's objects that both programs read.
    own: frozenset[str]
    common: tuple[str, ...]
    #: Temporaries that stay in the worker, and those that pass to the notebook partway.
    temporaries: tuple[str, ...]
    handed_over: tuple[str, ...]
    maybe_carried: frozenset[str]
    #: By line of the notebook's that more work follows: the temporaries which that work reads,
    #: and those which it may change.
    later: dict[int, tuple[str, ...]]
    changed_later: dict[int, tuple[str, ...]]
    #: Carried names that are written before the workers' part is over.
    late: frozenset[str]
    #: The notebook's lines: those in an inner loop, those that can `break`, and the last.
    inner_lines: frozenset[int]
    break_lines: frozenset[int]
    last_line: int
    #: Whether the notebook's part may change what it is sent, and may leave some of it unread.
    may_mutate: bool
    may_skip: bool
    #: Whether it is known that no item can change.
    simple_items: bool = False


class LastValuesQuery(NamedTuple):
    """Asked in place of an item when the loop is over."""

    #: For each temporary, the last iteration that counts.
    limits: dict[str, int]
    #: The first iteration whose item the notebook still has, and those whose tapes it has.
    items_from: int
    logs: frozenset[int]


class LastValuesReply(NamedTuple):
    worker: int
    #: The iteration that last set each name here, or -1; and the value, if that is the limit.
    indices: dict[str, int]
    values: dict[str, Any]
