"""Notices writes to captured objects, which stay in the worker.

The baseline is taken in the worker: an unchanged object can pickle differently after a trip.
"""

from __future__ import annotations

import hashlib
import math
import mmap
import time
import zlib
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from nbpar.system.address import address_of, borrow, equal
from nbpar.system.pages import written_pages

from .memory import shared_heap
from .memory.views import SMALL, View
from .objects.type_checks import ATOMS, is_code
from .payload import MappedSegment
from .pickler import Discard, Pickler
from .receiver import Receiver
from .reducers import dataframes, rng, tensors

#: Seconds that each worker may spend on the baseline. Comparing takes about as long again.
BUDGET = 0.05
_SIZED = (list, dict, set, bytearray)
_INERT = {*ATOMS, ModuleType}


class _OutOfTime(Exception):
    pass


class _Hasher(Discard):
    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.hash = hashlib.sha1(usedforsecurity=False)
        self.deadline = deadline

    def write(self, data: Any) -> None:
        if self.size and time.perf_counter() > self.deadline:
            raise _OutOfTime
        super().write(data)
        self.hash.update(data)


def _by_identity(_: Pickler, obj: object) -> Any:
    return int, (id(obj),)


def _by_buffers(_: Pickler, column: Any) -> Any:
    """Arrow's buffers never change, but pandas copies them each time it pickles a column."""
    chunks = column.__arrow_array__().chunks
    return list, ([(c.offset, len(c), [b.address for b in c.buffers() if b]) for c in chunks],)


class _DataPickler(Pickler):
    """Looks at data only. Code stands for itself, and generators are meant to change."""

    sends_process_objects = (
        True  # A view of a multiprocessing Array then fails to pickle, and is not watched.
    )

    def choose(self, kind: type) -> Any:
        opaque = issubclass(kind, ModuleType) or rng.is_generator(kind)
        if opaque:
            return _by_identity
        reducer = super().choose(kind)
        if reducer is dataframes.reduce_arrow_column:
            return _by_buffers
        if reducer is tensors.reduce_tensor:
            return tensors.reduce_for_changes
        # Which frames share columns changes on merely reading them.
        return (lambda *_: NotImplemented) if reducer is dataframes.reduce_frame else reducer

    def add_view(self, view: View) -> int:
        # Thousands of tensors pickle to so little that the sink would hear of them too late.
        if len(self.views) > 256 and time.perf_counter() > getattr(self.sink, "deadline", math.inf):
            raise _OutOfTime
        return super().add_view(view)

    def token(self, obj: object) -> Any:
        ours = str(getattr(obj, "__module__", "")).startswith(("nbpar.", "builtins"))
        return None if ours else _by_identity(self, obj)


def _digest(pickler: Pickler, value: object) -> tuple[bytes, int] | None:
    """Large arrays count by address alone."""
    assert isinstance(pickler.sink, _Hasher)
    digest = pickler.sink.hash
    if not pickler.survey(value):
        return None
    for view in pickler.views:
        size = view.high - view.low
        by_value = size <= SMALL and not shared_heap.holds(view.low)
        digest.update(borrow(view.low, size) if by_value else b"%d" % view.low)
    return digest.digest(), pickler.sink.size


def fingerprint(value: object) -> bytes | None:
    """Equal for two values only if their code and data are."""
    pickler = Pickler(_Hasher(time.perf_counter() + BUDGET))
    found = _digest(pickler, value)
    large = any(
        view.high - view.low > SMALL or shared_heap.holds(view.low) for view in pickler.views
    )
    return found[0] if found and not large else None


def state_of(value: object, mapped: Sequence[MappedSegment] = ()) -> object:
    """Differs after any change to the value, however long that takes to see.

    Data in ``mapped`` counts by address alone, since `written` is quicker. None if unknown.
    """
    pickler = _DataPickler(_Hasher(math.inf))
    found = _digest(pickler, value)
    segments = [(start := address_of(m.private), start + len(m.private)) for m in mapped]
    sums = [
        zlib.crc32(borrow(view.low, view.high - view.low))
        for view in pickler.views
        if view.high - view.low > SMALL and not any(a <= view.low < b for a, b in segments)
    ]
    return found and (found[0], sums)


def spans_of(value: object) -> list[tuple[int, int]]:
    """The addresses between which the value's arrays and tensors lie."""
    pickler = _DataPickler(Discard())
    return [(view.low, view.high) for view in pickler.views] if pickler.survey(value) else []


def written(mapped: Sequence[MappedSegment]) -> set[str]:
    """The labels of the mapped data that differs from its segment, with no limit on time."""
    return {label for segment in mapped for label in _written_regions(segment, math.inf)}


def _contents(value: Any, deadline: float) -> bytes | None:
    if isinstance(value, type):
        value = {
            k: v for k, v in vars(value).items() if k[0] != "_" and type(v) in {*_INERT, *_SIZED}
        }
    found = _digest(_DataPickler(_Hasher(deadline)), value)
    return found[0] if found else None


class Baseline:
    """The captured variables as they arrived."""

    def __init__(self, receiver: Receiver, budget: float = BUDGET) -> None:
        self._receiver = receiver
        self._budget = budget
        self._lengths: dict[int, int] = {}
        self._digests: dict[int, bytes | None] = {}
        deadline = time.perf_counter() + budget
        data = {
            at: value
            for at, (_, value, *_) in enumerate(receiver.watched)
            if type(value) not in _INERT
            and (not is_code(value) or (isinstance(value, type) and id(value) in receiver.tokens))
        }
        self._lengths = {at: len(value) for at, value in data.items() if isinstance(value, _SIZED)}
        # Short containers first: they are the likely accumulators.
        for at in sorted(data, key=lambda at: self._lengths.get(at, 1000)):
            if (now := time.perf_counter()) < deadline:
                self._digests[at] = _contents(data[at], now + (deadline - now) / 2)

    def changed(self) -> tuple[set[str], set[str]]:
        """The labels of the objects that were changed, and of the names that were rebound."""
        mutated, rebound = set(), set()
        deadline = time.perf_counter() + 2 * self._budget
        for at, (label, value, home, name) in enumerate(self._receiver.watched):
            scope = (
                home if isinstance(home, dict) else {name: value} if home is None else vars(home)
            )
            # A global that starts as None is being set up once in each worker.
            if scope.get(name) is not value and value is not None:
                rebound.add(label)
            if at in self._lengths and len(value) != self._lengths[at]:
                mutated.add(label)
            elif before := self._digests.get(at):
                after = _contents(value, deadline)
                if after is not None and after != before:
                    mutated.add(label)
        deadline = time.perf_counter() + self._budget
        for mapped in self._receiver.mapped:
            mutated |= _written_regions(mapped, deadline)
        return mutated & {binding.label for binding in self._receiver.watched}, rebound


def _written_regions(mapped: MappedSegment, deadline: float) -> set[str]:
    """Compare mapped data with its segment: only the written pages, where the OS names them."""
    labels: set[str] = set()
    private, pristine = address_of(mapped.private), address_of(mapped.pristine)
    pages = written_pages(private, len(mapped.private))
    if pages is not None and 1 not in pages:
        return labels
    step = 1 << 20
    for label, at, size in mapped.regions:
        end = at + size
        while at < end and label not in labels:
            if pages is not None:
                page = pages.find(1, at // mmap.PAGESIZE, -(-end // mmap.PAGESIZE))
                if page < 0:
                    break
                at = max(at, page * mmap.PAGESIZE)
            if not equal(private + at, pristine + at, min(step, end - at)):
                labels.add(label)
            at += step
            if time.perf_counter() > deadline:
                break  # Each region still gets its first stretch compared.
    return labels
