"""This module makes the cost of digests linear: an object that many items hold is read only once.

Three things stand in the way of simply keeping every digest by its object's id.

- Keeping an object keeps its memory, and pickle's parts of an item are often fresh copies. So
  between items, only those objects are kept that were costly and that something else still holds.
- The digest of an object in a cycle leaves out the objects through which it was reached. So when
  the first object of the cycle is done, its digest is added to those of all the others.
- An iterator may refill one object for each item. If it can, no digest of data is trusted again,
  but a large array is compared with a copy, which is many times faster than digesting it.
"""

import hashlib
import itertools
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbpar.system.address import address_of, borrow, equal
from nbpar.transfer.objects import type_checks
from .first_digests import MARSHALLED, FirstDigester, flat, joined

#: Work is counted in values, and `_BYTES` bytes of data count as one. This much is worth keeping.
_COSTLY, _BYTES = 32, 256
_LONG, _BLOCK = _COSTLY * _BYTES, 1024
#: The copies of one item's arrays take at most this many bytes.
_MOST_COPIED = 256 << 20
_NO_CYCLE = sys.maxsize
_Arrays = dict[Any, tuple[bytes, bytes | None]]


class _Known(NamedTuple):
    """This is an object's digest. The object is kept too, so that its id is not used again."""

    value: Any
    digest: bytes
    work: int


def _is_short(value: Any) -> bool:
    kind = type(value)
    return len(value) < _LONG if kind is str or kind is bytes else kind in MARSHALLED


class RememberingDigester(FirstDigester):
    """This is a digester that reads each object once, as long as the object cannot have changed."""

    def __init__(self, *, split: bool) -> None:
        super().__init__(split=split)
        #: By id, these are the objects of the current item, of earlier items, and all the code.
        self._current: dict[int, _Known] = {}
        self._earlier: dict[int, _Known] = {}
        self._definitions: dict[int, _Known] = {}
        self._work = 0
        #: This is the least depth of an open object to which the current one has led back.
        self._leads_back_to = _NO_CYCLE
        #: By id, that depth for each finished object whose cycle is not finished.
        self._in_cycles: dict[int, int] = {}
        #: By place and layout, the digests and copies of the last item's arrays and of this one's.
        self._last_arrays: _Arrays = {}
        self._arrays: _Arrays | None = None

    def key(self, item: Any, *, may_refill: bool = False) -> bytes:
        """Return an item's key. With ``may_refill``, objects may have changed since the last."""
        if _is_short(item):
            return hashlib.sha256(flat(item)).digest()[:8]
        self._last_arrays, self._arrays = self._arrays or {}, {} if may_refill else None
        found = self.digest(item)[:8]
        if may_refill:  # Only text cannot change. It is kept for as long as each item has it.
            self._earlier = {i: k for i, k in self._current.items() if type(k.value) in MARSHALLED}
            self._current.clear()
        # An object comes off before its parts, so dropping a copy lets go of those too.
        while self._current:
            ident, known = self._current.popitem()
            if known.work >= _COSTLY and sys.getrefcount(known.value) > 2:
                self._earlier[ident] = known
        return found

    def digest(self, value: Any) -> bytes:
        self._work += 1
        if _is_short(value):
            return hashlib.sha256(flat(value)).digest()
        kind, ident = type(value), id(value)
        if known := self._earlier.get(ident):
            if kind in MARSHALLED:
                self._current[ident] = known
            return known.digest
        if known := self._definitions.get(ident) or self._current.get(ident):
            self._leads_back_to = min(self._leads_back_to, self._in_cycles.get(ident, _NO_CYCLE))
            return known.digest
        depth = len(self._open)
        if ident in self._open:
            self._leads_back_to = min(self._leads_back_to, self._open[ident])
            return joined("cycle", str(depth - self._open[ident]))
        outer, before, waiting = self._leads_back_to, self._work, len(self._in_cycles)
        self._open[ident], self._leads_back_to = depth, _NO_CYCLE
        # Each call between here and the next `digest` would lower the depth that data may have.
        if kind is tuple or kind is list:
            found = self._sequence(kind.__name__, value)
        elif kind is dict:
            found = joined(self._sequence("keys", value), self._sequence("dict", value.values()))
        elif kind is str or kind is bytes:
            self._work += len(value) // _BYTES
            found = hashlib.sha256(flat(value)).digest()
        elif self._arrays is not None and (place := _place_of(value)):
            found = self._refilled(value, place, self._arrays)
        else:
            found = self._describe(value)
        del self._open[ident]
        work = self._work - before
        if kind is not tuple and kind is not dict and kind is not list:
            table = self._definitions if type_checks.is_code(value) else self._current
            table[ident] = _Known(value, found, work)
        elif work >= _COSTLY:
            self._current[ident] = _Known(value, found, work)
        if self._leads_back_to < depth:
            self._in_cycles[ident] = self._leads_back_to
        elif len(self._in_cycles) > waiting:
            self._finish_cycle(waiting, found)
        self._leads_back_to = min(outer, self._in_cycles.get(ident, _NO_CYCLE))
        return found

    def _finish_cycle(self, others: int, first: bytes) -> None:
        while len(self._in_cycles) > others:
            ident, _ = self._in_cycles.popitem()
            for table in (self._current, self._definitions):
                if known := table.get(ident):
                    table[ident] = known._replace(digest=joined(known.digest, first))

    def _global(self, scope: dict[str, Any], name: str) -> bytes:
        if not self._split:
            return super()._global(scope, name)
        # A global has a digest of its own, so no cycle passes through it.
        outer, self._in_cycles = self._in_cycles, {}
        found = super()._global(scope, name)
        self._in_cycles = outer
        return found

    def _refilled(self, value: Any, place: tuple[Any, ...], arrays: _Arrays) -> bytes:
        """Digest an array, unless it is the same as the copy of the last item's."""
        address, size, *_ = place
        last, copy = self._last_arrays.get(place, (b"", None))
        if copy is None or not equal(address_of(copy), address, size):
            found, copy = self._describe(value), None
            copied = sum(len(other) for _, other in arrays.values() if other)
            if found == last and copied + size <= _MOST_COPIED:
                copy = bytes(borrow(address, size))
            last = found
        arrays[place] = last, copy
        return last

    def _array(self, array: Any) -> bytes:
        self._work += array.nbytes // _BYTES
        return super()._array(array)

    def _tensor(self, tensor: Any) -> bytes:
        self._work += _COSTLY
        return super()._tensor(tensor)

    def _sequence(self, name: str, values: Iterable[Any], *, fleeting: bool = False) -> bytes:
        digest, source, outer = hashlib.sha256(name.encode()), iter(values), self._current
        while True:
            block = []
            for value in itertools.islice(source, _BLOCK):
                if not _is_short(value):
                    if fleeting:
                        self._current = {}
                    value = (self.digest(value),)
                block.append(value)
            self._work += len(block)
            digest.update(flat(block))
            if len(block) < _BLOCK:
                self._current = outer
                return digest.digest()


def _place_of(value: Any) -> tuple[Any, ...] | None:
    """Return the address, size and layout of a large array or tensor that is only its bytes."""
    if type(value) in type_checks.loaded_classes("numpy", "ndarray"):
        if value.nbytes >= _LONG and value.flags.forc and type_checks.has_plain_dtype(value):
            return value.ctypes.data, value.nbytes, value.dtype, value.shape, value.strides
    elif type(value) in type_checks.loaded_classes("torch", "Tensor") and not vars(value):
        is_plain = value.is_cpu and type_checks.is_dense(value) and value.is_contiguous()
        if is_plain and value.nbytes >= _LONG and not (value.is_conj() or value.is_neg()):
            return (
                value.data_ptr(),
                value.nbytes,
                str(value.dtype),
                value.shape,
                value.requires_grad,
            )
    return None
