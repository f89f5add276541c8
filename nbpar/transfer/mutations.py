"""This module tells whether a value has been written to.

Objects are compared by their pickles, and mapped arrays with the segment they came in. Many objects
fill a cache when they are only read, so pickles that differ are then compared part by part, with
the rules of `code.caches`.
"""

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
from . import gc_pause
from .code.caches import CacheRules
from .memory import shared_heap
from .memory.views import SMALL, View
from .objects import pickle_diff
from .objects.type_checks import ATOMS
from .payload import MappedSegment
from .pickler import Pickler
from .reducers import arrays, dataframes, polars_frames, rng, tensors
from .reducers.base import Discard

#: Each worker may spend this many seconds on the baseline. Comparing takes about as long again.
BUDGET = 0.05
#: A baseline keeps about this many bytes of pickles. What does not fit is not compared.
MOST_BYTES = 16 << 20
#: Two pickles that differ get this many seconds to show a difference that counts.
_DIFF_SECONDS = 0.25
#: Where arrays are sampled, one is read whole up to this size, and then only so many of its bytes.
_SUMMED_BYTES, _SAMPLED_BYTES = 256 << 10, 1024
SIZED = (list, dict, set, bytearray)
INERT = {*ATOMS, ModuleType}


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


def _by_buffers(_: Pickler, column: Any) -> Any:
    """Reduce an Arrow column to the addresses of its buffers, which pickling would copy."""
    chunks = column.__arrow_array__().chunks  # Arrow's buffers never change.
    return list, ([(c.offset, len(c), [b.address for b in c.buffers() if b]) for c in chunks],)


class _DataPickler(Pickler):
    """This pickles data only. Code counts by identity, as do generators, which may change."""

    #: A view of a multiprocessing Array then fails to pickle, and so is not watched.
    sends_process_objects = True

    def by_identity(self, obj: object) -> Any:
        return int, (id(obj),)

    def choose(self, kind: type) -> Any:
        if issubclass(kind, ModuleType) or rng.is_generator(kind):
            return type(self).by_identity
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
        return None if ours else self.by_identity(obj)


def _digest(pickler: Pickler, value: object) -> bytes | None:
    """Return a digest of a value's pickle, with the bytes of its small arrays only."""
    assert isinstance(pickler.sink, _Hasher)
    digest = pickler.sink.hash
    if not pickler.survey(value):
        return None
    for view in pickler.views:
        if not _by_address(view):
            digest.update(borrow(view.low, view.span))
    return digest.digest()


def _by_address(view: View) -> bool:
    return view.span > SMALL or shared_heap.holds(view.low)


def quick_digest(value: object) -> bytes | None:
    """Return a digest of a value's code and data, or None if the value is too large to read."""
    pickler = Pickler(_Hasher(time.perf_counter() + BUDGET))
    found = _digest(pickler, value)
    return None if any(map(_by_address, pickler.views)) else found


def full_digest(value: object, mapped: Sequence[MappedSegment] = ()) -> object:
    """Return something that differs after any change to a value, however long that takes.

    Data in ``mapped`` counts by address, since `written_labels` is quicker. Other arrays count by
    their bytes, because an object may make them anew for each pickle. None means unknown.
    """
    pickler = _DataPickler(_Hasher(math.inf))
    found = _digest(pickler, value)
    segments = [(start := address_of(m.private), start + len(m.private)) for m in mapped]
    sums = [
        v.low if any(a <= v.low < b for a, b in segments) else zlib.crc32(borrow(v.low, v.span))
        for v in pickler.views
        if _by_address(v)
    ]
    return found and (found, sums)


def spans_of(value: object) -> list[tuple[int, int]]:
    """Return the addresses between which a value's arrays and tensors lie."""
    pickler = _DataPickler(Discard())
    return [(view.low, view.high) for view in pickler.views] if pickler.survey(value) else []


def written_labels(mapped: Sequence[MappedSegment]) -> set[str]:
    """Return the labels of the mapped data that differs from its segment, with no time limit."""
    return {label for segment in mapped for label in written_regions(segment, math.inf)}


class _Chunks(Discard):
    """This sink keeps what is written, until there is too much of it or the time is up."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.chunks: list[bytes] = []
        self.deadline = deadline

    def write(self, data: Any) -> None:
        late = self.size and time.perf_counter() > self.deadline
        super().write(data)
        if late or self.size > MOST_BYTES:
            raise _OutOfTime
        self.chunks.append(bytes(data))


class _RecordPickler(_DataPickler):
    """This writes pickles for `pickle_diff`, in which no part depends on the parts before it."""

    def __init__(self, sink: _Chunks, *, samples_arrays: bool) -> None:
        super().__init__(sink)
        self._samples_arrays = samples_arrays
        self.by_id: dict[int, Any] = {}
        #: By id, these are clones of the large polars frames, which a write leaves as they were.
        self.clones: dict[int, Any] = {}

    def choose(self, kind: type) -> Any:
        reducer = super().choose(kind)
        if reducer is arrays.reduce_array:
            return arrays.reduce_for_changes
        if reducer not in (polars_frames.reduce_frame, polars_frames.reduce_series):
            return reducer
        return lambda pickler, data: pickler.by_clone(data) or reducer(pickler, data)

    def by_clone(self, data: Any) -> Any:
        if not polars_frames.is_large(data):
            return None
        self.clones[id(data)] = data.clone()
        return self.by_identity(data)

    def by_identity(self, obj: object) -> Any:
        self.by_id[id(obj)] = obj
        return pickle_diff.by_id, (id(obj),)

    def add_view(self, view: View) -> Any:
        """Return the view's bytes or its address, in place of its position among the views."""
        super().add_view(view)
        if not _by_address(view):
            return bytes(borrow(view.low, view.span))
        if self._samples_arrays and view.span == view.nbytes and not shared_heap.holds(view.low):
            data, step = borrow(view.low, view.span), view.span // _SAMPLED_BYTES | 1
            return b"%d" % zlib.crc32(data if view.span <= _SUMMED_BYTES else bytes(data[::step]))
        return view.low


class Record:
    """This is a value's data at one moment. It is empty if that could not be read in time.

    A large array counts by its address, or with ``samples_arrays`` by some of its bytes. With
    ``holds_arrays``, the record keeps the arrays alive, so that no other array can get their addresses.
    """

    def __init__(
        self,
        value: Any,
        deadline: float | None = None,
        *,
        samples_arrays: bool = False,
        holds_arrays: bool = False,
    ) -> None:
        if isinstance(value, type):
            kinds = {*INERT, *SIZED}
            value = {k: v for k, v in vars(value).items() if k[0] != "_" and type(v) in kinds}
        sink = _Chunks(deadline or time.perf_counter() + BUDGET)
        pickler = _RecordPickler(sink, samples_arrays=samples_arrays)
        self._samples_arrays = samples_arrays
        self._chunks = sink.chunks if pickler.survey(value) else []
        self._buffers = pickler.buffers[::2] if self._chunks else []
        self._by_id, self.size = pickler.by_id, sink.size if self._chunks else 0
        self._clones, self._views = pickler.clones, pickler.views if holds_arrays else []
        #: Whether `differs` found that something in the value has put its arrays in order.
        self.reordered = False
        #: Whether `differs` had to compare the pickles part by part.
        self.was_compared = False

    def differs(self, value: Any, deadline: float | None = None) -> bool:
        """Return whether the value is known to have been written to since."""
        return bool(self.compare(value, deadline))

    @gc_pause.paused
    def compare(
        self, value: Any, deadline: float | None = None, rules: CacheRules | None = None
    ) -> bool | None:
        """Return whether the value has been written to since, or None if that cannot be told."""
        if not self._chunks:
            return None
        now = Record(value, deadline, samples_arrays=self._samples_arrays, holds_arrays=True)
        if not now._chunks:
            return None
        kept = self._clones.keys() & now._clones.keys()
        if any(polars_frames.differ(self._clones[at], now._clones[at]) for at in kept):
            return True
        if (self._chunks, self._buffers) == (now._chunks, now._buffers):
            return False
        self.was_compared = True
        try:
            old, new = self._picture(), now._picture()
        except Exception:  # Nothing shows that the difference is more than a cache.
            return None
        comparison = pickle_diff.Comparison(rules or CacheRules(), now._temporary_addresses(value))
        found = comparison.differ(old, new, until := time.perf_counter() + _DIFF_SECONDS)
        self.reordered = comparison.reordered
        # Pickles can differ for no reason that shows, as when 1 has become 1.0.
        return found if found or (comparison.met_cache and time.perf_counter() < until) else None

    def _temporary_addresses(self, value: Any) -> set[int]:
        """Return the addresses of the arrays that the value makes anew whenever it is pickled."""
        addresses = {view.low for view in self._views if _by_address(view)}
        return addresses and addresses - {low for low, _ in spans_of(value)}

    def _picture(self) -> Any:
        buffers = (repr(buffer).encode() for buffer in self._buffers)
        return pickle_diff.picture_of(b"".join(self._chunks), buffers, self._by_id)


def written_regions(mapped: MappedSegment, deadline: float) -> set[str]:
    """Return the labels of changed regions. Where it can, this reads only the written pages."""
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
