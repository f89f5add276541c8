"""This module makes digests of an object's state that agree between processes.

A pickle would not do: it depends on the order of sets, on which equal strings are one object, and
on the layout of arrays. A digest covers the same state by value. Another numbered object counts by
its key alone, so each object of a large graph is read once.
"""

import hashlib
import marshal
import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbpar.system.address import borrow
from nbpar.transfer.memory.arrow_slices import trimmed
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.objects.type_checks import (
    ATOMS,
    has_plain_dtype,
    is_dense,
    is_instance,
    is_polars,
    is_tensor,
    loaded_classes,
)
from nbpar.transfer.reducers import polars_frames

MARSHALLED = ATOMS - {range}
#: Reading one member of a container takes about as long as reading this many bytes of an array.
_BYTES_PER_MEMBER = 256


class StateDigester:
    """This makes the digests of objects at one moment. It gives up after ``budget`` bytes."""

    def __init__(self, key_of: Callable[[Any], int | None], budget: float = math.inf) -> None:
        self._key_of, self.budget = key_of, budget
        #: By an object's id, these are the ids of what it holds directly, apart from atoms.
        self.parts: defaultdict[int, list[int]] = defaultdict(list)
        #: These are the numbered objects that were met as parts.
        self.reached: list[Any] = []
        #: By id, this has each part's summary. It holds the part so that the id stays unique.
        self._summaries: dict[int, tuple[Any, Any]] = {}

    def digest(self, obj: Any) -> bytes | None:
        """Return the digest of a numbered object, or None if its state cannot be read."""
        try:
            return _hashed(self._reduction(obj))
        except Exception:
            return None

    def _summary(self, value: Any, holder: Any) -> Any:
        """Return a few atoms that stand for a part of ``holder``."""
        if type(value) in MARSHALLED:
            return value
        if isinstance(value, type):
            return value.__module__, value.__qualname__
        self.parts[id(holder)].append(id(value))
        if (key := self._key_of(value)) is not None:
            self.reached.append(value)
            return [key]
        if id(value) not in self._summaries:
            self._summaries[id(value)] = value, ()  # This stands for the value in a cycle.
            try:
                self._summaries[id(value)] = value, (_hashed(self._contents(value)),)
            except BaseException:
                del self._summaries[id(value)]
                raise
        return self._summaries[id(value)][1]

    def _members(self, members: Collection[Any], holder: Any) -> list[Any]:
        self._spend(len(members) * _BYTES_PER_MEMBER)
        if MARSHALLED.issuperset(map(type, members)):
            return list(members)
        return [self._summary(member, holder) for member in members]

    def _contents(self, value: Any) -> Any:
        kind = type(value)
        if kind is dict:
            return "dict", self._members(value, value), self._members(value.values(), value)
        if kind is list or kind is tuple:
            return kind.__name__, self._members(value, value)
        if isinstance(value, (set, frozenset)):
            members = sorted(marshal.dumps(member, 2) for member in self._members(value, value))
            return kind.__name__, members, self._summary(getattr(value, "__dict__", None), value)
        if kind is bytearray or kind is pickle.PickleBuffer:
            return "buffer", self._checksum(pickle.PickleBuffer(value).raw())
        if kind is FunctionType:
            code = value.__code__
            state = closure_of(value), value.__defaults__, value.__kwdefaults__, vars(value)
            return code.co_filename, code.co_firstlineno, code.co_code, self._members(state, value)
        if isinstance(value, ModuleType):
            return "module", value.__name__
        if kind in loaded_classes("numpy", "ndarray") and has_plain_dtype(value):
            self._spend(value.nbytes)
            data = value.ravel().view("u1")
            return "array", str(value.dtype), value.shape, zlib.crc32(data)
        if is_polars(value):
            self._spend(polars_frames.size_of(value))
            columns = list(map(polars_frames.summary, polars_frames.columns_of(value)))
            return kind.__name__, self._members(columns, value)
        if is_instance(value, "pyarrow", "Array", "ChunkedArray"):
            chunks = trimmed(getattr(value, "chunks", [value]))  # A slice is sent in this form.
            return kind.__name__, self._members([chunk.__reduce__() for chunk in chunks], value)
        return self._tensor(value) if is_tensor(value) else self._reduction(value)

    def _tensor(self, tensor: Any) -> Any:
        if not is_dense(tensor):
            raise TypeError("only the bytes of a dense tensor can be read")
        self._spend(size := tensor.numel() * tensor.element_size())
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        checksum = zlib.crc32(borrow(dense.data_ptr(), size)) if size else 0
        grad = tensor.grad if tensor.is_leaf else None
        state = type(tensor), str(tensor.dtype), str(tensor.device), tensor.requires_grad, grad
        return tuple(tensor.shape), checksum, self._members((*state, vars(tensor)), tensor)

    def _reduction(self, obj: Any) -> Any:
        registered = cloudpickle.Pickler.dispatch_table.get(type(obj))
        reduction = registered(obj) if registered else obj.__reduce_ex__(5)
        if isinstance(reduction, str):
            return "global", getattr(obj, "__module__", None), reduction
        padded: list[Any] = [*reduction, None, None, None]
        make, args, state, *members = padded[:5]
        is_named = isinstance(make, (type, FunctionType, BuiltinFunctionType))
        found = [make.__qualname__ if is_named else self._summary(make, obj)]
        found.append(self._members(args, obj))
        if type(state) is dict:
            found += self._members(state, obj), self._members(state.values(), obj)
        else:
            found.append(self._summary(state, obj))
        return found + [self._members(list(more), obj) for more in members if more is not None]

    def _checksum(self, data: memoryview) -> int:
        self._spend(data.nbytes)
        return zlib.crc32(data)

    def _spend(self, size: int) -> None:
        self.budget -= size
        if self.budget < 0:
            raise OverflowError


def _hashed(atoms: Any) -> bytes:
    # Version 2 of the format does not record which of the strings are one object.
    return hashlib.blake2b(marshal.dumps(atoms, 2), digest_size=12).digest()
