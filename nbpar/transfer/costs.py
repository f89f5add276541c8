"""This module measures what a variable costs to send."""

from collections import Counter, deque
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .code.code_names import is_users_class
from .memory.views import IN_HEAP, SMALL, Region
from .objects.search import Search
from .objects.type_checks import is_code, is_frame
from .pickler import Pickler
from .reducers.base import Discard

#: The pickler writes in frames of 64 KiB, so smaller sizes are only known by measuring again.
FRAMES = 128 << 10
#: `nbpar.share` takes these whole, and those inside an object from this length on.
_CONTAINERS, LONG = (list, tuple, dict, deque), 1000


@dataclass
class VariableCost:
    """This is one variable's cost: ``shared`` bytes once, and ``copied`` bytes in every worker."""

    label: str
    kind: str
    shared: int
    copied: int
    #: So many of the shared bytes came from `nbpar.share`, and so cost nothing to send.
    already_shared: int = 0
    #: Whether `nbpar.share` can take the copied bytes. If not, `nbpar.pin` can.
    is_for_sharing: bool = False

    @property
    def remedy(self) -> str:
        """The name of the function with which the variable is sent only once."""
        return "nbpar.share" if self.is_for_sharing or self.shared > self.copied else "nbpar.pin"


def _is_for_sharing(value: object) -> bool:
    """Return whether a value is a long container or a frame, or a user's object that has one."""

    def is_long(part: Any) -> bool:
        return is_frame(part) or (type(part) in (list, tuple, dict) and len(part) >= LONG)

    return type(value) in _CONTAINERS or bool(Search(is_long, is_users_class).find(value))


class _LimitedSink(Discard):
    def write(self, data: Any) -> None:
        super().write(data)
        if self.size > FRAMES:
            raise OverflowError


def _small_size(value: object, tokens: dict[int, int]) -> int | None:
    """Return the bytes that a value adds to each worker, or None if they are many."""
    pickler = Pickler(sink := _LimitedSink(), tokens)
    if not pickler.survey(value):
        return None
    return sink.size + sum(view.extent for view in pickler.views if view.extent <= SMALL)


class CostCounter:
    """This adds up, by a variable's label, the bytes in one sender's definitions."""

    def __init__(self) -> None:
        self._shared: Counter[str] = Counter()
        self._copied: Counter[str] = Counter()
        self._in_heap: Counter[str] = Counter()

    def add(self, pickled: Mapping[str, int], regions: Iterable[Region]) -> None:
        self._copied.update(pickled)
        for region in regions:
            sizes = self._shared if region.size > SMALL else self._copied
            sizes[region.view.label] += region.size
            if region.kinds & IN_HEAP:
                self._in_heap[region.view.label] += region.size

    @property
    def shared_bytes(self) -> int:
        return sum(list(self._shared.values()))

    def of(
        self,
        values: Mapping[str, Any],
        tokens: dict[int, int],
        pinned: Container[int],
        *,
        exact: bool,
    ) -> list[VariableCost]:
        """Return the cost of each of these variables, largest first.

        Copied sizes are known to a 64 KiB frame; ``exact`` measures the small ones again.
        """
        rows = []
        for label, value in values.items():
            shared, copied = self._shared[label], self._copied[label]
            if shared or copied > FRAMES or not is_code(value):
                if exact and copied <= FRAMES and id(value) not in pinned:
                    copied = _small_size(value, tokens) or copied
                kind, in_heap = type(value).__name__, self._in_heap[label]
                can_be_shared = copied > FRAMES and _is_for_sharing(value)
                rows.append(VariableCost(label, kind, shared, copied, in_heap, can_be_shared))
        return sorted(rows, key=lambda row: -row.shared - row.copied)
