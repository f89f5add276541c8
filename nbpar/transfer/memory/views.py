"""This module works out which bytes must travel for a set of arrays and tensors.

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

#: These bits say whose view it is. FOREIGN is a buffer from any other library.
NUMPY, TORCH, FOREIGN = 1, 2, 4
#: A region with this bit in its kinds is in the shared heap, so it must never arrive as a copy.
IN_HEAP = 8


@dataclass(slots=True, eq=False)
class View:
    """This is one array's or tensor's elements. They start at address ``first``, in the storage
    ``owner``, which covers ``extent`` bytes from the address ``base``."""

    kind: int
    keep: object  # This keeps the memory alive.
    owner: object
    base: int
    extent: int
    first: int
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]  # They count bytes.
    gather: Callable[[View], View] | None = None  # This makes a dense copy.
    tag: int = 0  # This tells apart the buffers of one owner.
    label: str = ""
    low: int = 0  # The bytes from `low` up to `high` are sent.
    high: int = 0
    remote: bool = False  # A view for another host is copied even if it is in the shared heap.

    def __post_init__(self) -> None:
        self.low, self.high = bounds(self.first, self.itemsize, self.shape, self.strides)

    @property
    def span(self) -> int:
        return self.high - self.low

    @property
    def nbytes(self) -> int:
        return self.itemsize * math.prod(self.shape)


@dataclass(slots=True, eq=False)
class Region:
    """This is a run of bytes that is sent once, for all the views into it."""

    address: int
    size: int
    view: View
    kinds: int
    views: int


class Position(NamedTuple):
    """This is the place of a view's first element in the regions that arrive."""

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
    """Return the regions to send, and each view's `Position` as a tuple, which pickles faster."""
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
        # An owner's foreign buffers are separate allocations, which are neighbours only by chance.
        follows = group and view.owner is group[-1].owner and view.kind != FOREIGN
        if group and (view.low < high or (view.low == high and follows)):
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
    """Return dense copies of the thin slices, such as a column of a matrix, that alias nothing."""
    copies: dict[View, View] = {}
    if not any(v.span > _SPARSE_SPAN and v.span > _SPARSE * v.nbytes for v in views):
        return copies
    for group, low, high in _overlapping(views):
        sparse = high - low > max(_SPARSE_SPAN, _SPARSE * sum(view.nbytes for view in group))
        can_gather = sparse and all(view.gather and not _overlaps_itself(view) for view in group)
        if can_gather and _disjoint(group, low, high):
            for view in group:
                assert view.gather
                copies[view] = view.gather(view)
                copies[view].label = view.label
    return copies


def _overlaps_itself(view: View) -> bool:
    """Return whether two of a view's elements may share an address, as in a broadcast."""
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
    if (np := sys.modules.get("numpy")) is None:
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
