"""Which bytes must travel for a set of arrays and tensors.

Views are matched by address, so aliasing survives even between numpy and torch.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

#: Storages up to this size arrive as ordinary copies, which can be resized.
SMALL = 2048
#: Storages up to this size travel whole, however little of them is in view.
_WHOLE = 16 << 10
#: A view is gathered into a dense copy when it fills less than 1/_SPARSE of a span this large.
_SPARSE = 4
_SPARSE_SPAN = 64 << 10
ALIGNMENT = 64

NUMPY, TORCH, FOREIGN = 1, 2, 4
#: Among a region's kinds: it is in `nbpar.share`'s memory, so it must never arrive as a copy.
LENT = 8


@dataclass(slots=True, eq=False)
class View:
    """Elements that start at ``first`` in the storage ``owner``, which spans ``base`` on."""

    kind: int
    keep: object  # keeps the memory alive
    owner: object
    base: int
    extent: int
    first: int
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes
    gather: Callable[[View], View] | None = None
    tag: int = 0  # tells apart the buffers of one owner
    label: str = ""
    low: int = 0
    high: int = 0
    remote: bool = False  # It goes to another machine, so as a copy even if it is shared.

    def __post_init__(self) -> None:
        self.low, self.high = bounds(self.first, self.itemsize, self.shape, self.strides)

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(slots=True, eq=False)
class Region:
    """A run of bytes that is sent once, for all the views into it."""

    address: int
    size: int
    view: View
    kinds: int
    views: int


class Position(NamedTuple):
    """Where a view's first element is after the trip."""

    region: int
    offset: int
    gathered: bool


def bounds(first: int, item: int, shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    low, high = first, first + item
    for length, stride in zip(shape, strides, strict=True):
        if stride < 0:
            low += (length - 1) * stride
        else:
            high += (length - 1) * stride
    return low, high


def plan(views: list[View]) -> tuple[list[Region], list[tuple[int, int, bool]]]:
    """The regions to send, and each view's `Position` (as a plain tuple, which pickles fast)."""
    gathered = _gather_sparse(views)
    final = [gathered.get(view, view) for view in views]
    _widen(final)
    regions: list[Region] = []
    found = {}
    for group, low, high in _overlapping(final):
        kinds = 0
        if len(group) > 1:  # A view of bytes must not push a wider type off its alignment.
            low = max(min(view.base for view in group), low - low % 16)
        for view in group:
            found[view] = (len(regions), view.first - low)
            kinds |= view.kind
        regions.append(Region(low, high - low, group[0], kinds, len(group)))
    return regions, [(*found[new], new is not old) for old, new in zip(views, final, strict=True)]


def _overlapping(views: list[View]) -> Iterator[tuple[list[View], int, int]]:
    group: list[View] = []
    low = high = 0
    for view in sorted(views, key=attrgetter("low")):
        if group and (view.low < high or (view.low == high and view.owner is group[-1].owner)):
            group.append(view)
            high = max(high, view.high)
        else:
            if group:
                yield group, low, high
            group, low, high = [view], view.low, view.high
    if group:
        yield group, low, high


def _widen(views: list[View]) -> None:
    """Send a whole storage if it is small or mostly in view, which keeps storage offsets."""
    partial = [view for view in views if view.high - view.low < view.extent]
    covered: Counter[int] = Counter()
    for group, low, high in _overlapping(partial):
        covered[group[0].base] += high - low
    for view in partial:
        if view.extent <= _WHOLE or covered[view.base] * 2 >= view.extent:
            view.low, view.high = view.base, view.base + view.extent


def _gather_sparse(views: list[View]) -> dict[View, View]:
    """Dense copies of thin slices, such as one column of a matrix, that alias nothing."""
    copies: dict[View, View] = {}
    if not any(
        v.high - v.low > _SPARSE_SPAN and v.nbytes * _SPARSE < v.high - v.low for v in views
    ):
        return copies
    for group, low, high in _overlapping(views):
        if (
            high - low > max(_SPARSE_SPAN, _SPARSE * sum(view.nbytes for view in group))
            and all(view.gather and not _repeats(view) for view in group)
            and _disjoint(group, low, high)
        ):
            for view in group:
                assert view.gather
                copies[view] = view.gather(view)
                copies[view].label = view.label
    return copies


def _repeats(view: View) -> bool:
    """Whether two of the view's elements may share an address, as in a broadcast or a window."""
    reach = view.itemsize
    for stride, length in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if length > 1:
            if stride < reach:
                return True
            reach += (length - 1) * stride
    return False


def _disjoint(group: list[View], low: int, high: int) -> bool:
    if len(group) == 1:
        return True
    np = sys.modules.get("numpy")
    if np is None:
        return False
    unit = math.gcd(*(n for v in group for n in (v.itemsize, v.first - low, *v.strides)))
    taken = np.zeros((high - low) // unit, bool)
    for view in group:
        shape = (*view.shape, view.itemsize // unit)
        strides = (*(stride // unit for stride in view.strides), 1)
        marks = np.ndarray(shape, bool, taken, (view.first - low) // unit, strides)
        if marks.any():
            return False
        marks[...] = True
    return True
