"""Which rank the running code is."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    #: Workers in the run. A mapped function has siblings, but is a world of one.
    siblings: int = 1
    host: int = 0


# Not a ContextVar: threads that the user's code starts are the same rank.
_stack = [RankInfo()]


def current() -> RankInfo:
    return _stack[-1]


def key(host: int, pid: int) -> int:
    """Tells a process from every other in its run. Pids alone repeat from host to host."""
    return host << 32 | pid


def own_key() -> int:
    return key(current().host, os.getpid())


@contextlib.contextmanager
def acting_as(identity: RankInfo) -> Iterator[None]:
    _stack.append(identity)
    try:
        yield
    finally:
        _stack.remove(identity)
