"""This module measures what a variable costs to send."""

from dataclasses import dataclass
from typing import Any

from .memory.views import SMALL
from .pickler import Pickler
from .reducers.base import Discard

#: The pickler writes in frames of 64 KiB, so smaller sizes are only known by measuring again.
FRAMES = 128 << 10


@dataclass
class VariableCost:
    """This is one variable's cost: ``shared`` bytes once, and ``copied`` bytes in every worker."""

    label: str
    kind: str
    shared: int
    copied: int
    #: So many of the shared bytes came from `nbpar.share`, and so cost nothing to send.
    already_shared: int = 0


class _LimitedSink(Discard):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > FRAMES:
            raise OverflowError


def small_size(value: object, tokens: dict[int, int]) -> int | None:
    """Return the bytes that a value adds to each worker, or None if they are many."""
    pickler = Pickler(sink := _LimitedSink(), tokens)
    if not pickler.survey(value):
        return None
    return sink.size + sum(view.extent for view in pickler.views if view.extent <= SMALL)
