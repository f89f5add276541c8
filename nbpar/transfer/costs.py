"""What each variable costs to send."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .memory.views import SMALL
from .pickler import Discard, Pickler

#: The pickler writes in frames of 64 KiB, so smaller sizes are only known by measuring again.
FRAMES = 128 << 10


@dataclass
class VariableCost:
    """One variable's cost: ``shared`` bytes once, and ``copied`` bytes in every worker."""

    label: str
    kind: str
    shared: int
    copied: int


class _Short(Discard):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > FRAMES:
            raise OverflowError


def small_size(value: object, tokens: dict[int, int]) -> int | None:
    """The bytes that a value adds to each worker, if they are few."""
    pickler = Pickler(sink := _Short(), tokens)
    if not pickler.survey(value):
        return None
    return sink.size + sum(view.extent for view in pickler.views if view.extent <= SMALL)
