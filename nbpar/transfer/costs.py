"""This module measures what a variable costs to send."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from .code.code_names import is_users_module
from .memory.views import SMALL
from .objects.search import Search
from .objects.type_checks import is_frame
from .pickler import Pickler
from .reducers.base import Discard

#: The pickler writes in frames of 64 KiB, so smaller sizes are only known by measuring again.
FRAMES = 128 << 10
#: `nbpar.share` takes these whole, and those inside an object from this length on.
_CONTAINERS, _LONG = (list, tuple, dict, deque), 1000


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


def is_for_sharing(value: object) -> bool:
    """Return whether a value is a long container or a frame, or a user's object that has one."""

    def is_long(part: Any) -> bool:
        return is_frame(part) or (type(part) in (list, tuple, dict) and len(part) >= _LONG)

    def may_enter(kind: type) -> bool:
        return is_users_module(kind.__module__)

    return type(value) in _CONTAINERS or bool(Search(is_long, may_enter).find(value))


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
