"""This module compares values that are in different processes, by their digests."""

import hashlib
import io
import os
import pickle
import types
from typing import Any

from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.reducers import rng
from . import objects
from .object_refs import ObjectPaths


def _bytes_of(array: Any) -> Any:
    """Return what stands for an array's values, without copying a large one."""
    if array.nbytes < 4096 or type(array).__name__ != "ndarray":
        return array.tobytes()
    return hashlib.sha1(array.ravel().view("u1"), usedforsecurity=False).digest()


class _ByValue(pickle.Pickler):
    """This leaves out what differs between processes: layout, sharing, and where classes live."""

    known: ObjectPaths | None = None

    def persistent_id(self, obj: Any) -> Any:
        if self.known and id(obj) in self.known:
            return repr(self.known.path_to(obj))
        if type(obj) in (set, frozenset):
            return b"".join(sorted(value_digest(member, self.known) for member in obj))
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, type):
            return (type, (obj.__qualname__,)) if obj.__module__ == "__main__" else NotImplemented
        if kind is types.FunctionType and objects.is_users(obj):
            code = obj.__code__
            parts = code.co_code, code.co_names, repr(code.co_consts), obj.__defaults__
            return tuple, ((*parts, closure_of(obj)),)
        if rng.is_generator(kind):  # Each worker has a stream of its own.
            return tuple, ((kind.__name__,),)
        if objects.is_one_of(obj, "torch", "Tensor"):
            return tuple, ((str(obj.dtype), obj.detach().cpu().numpy(), obj.is_leaf and obj.grad),)
        if objects.is_one_of(obj, "pandas", "Series"):
            return tuple, ((obj.name, str(obj.dtype), obj.index.to_numpy(), obj.to_numpy()),)
        if objects.is_one_of(obj, "pandas", "DataFrame"):
            return tuple, ([column for _, column in obj.items()],)
        if objects.is_one_of(obj, "numpy", "ndarray"):
            data = obj.tolist() if obj.dtype.hasobject else _bytes_of(obj)
            return tuple, ((str(obj.dtype), obj.shape, data),)
        nature = objects.nature(kind)
        if nature == objects.CONTAINER or (nature == objects.PLAIN and objects.is_users(kind)):
            attributes = sorted(objects.attributes(obj).items())
            return tuple, ((kind.__name__, objects.contents(obj), attributes),)
        return NotImplemented


def value_digest(value: Any, known: ObjectPaths | None = None, *, strict: bool = True) -> bytes:
    """Return a digest that is the same, in any two processes, only for equal values.

    The ``known`` objects count by their paths, without being read. A value that cannot be read
    equals no other if this is ``strict``, and otherwise every other such value.
    """
    pickler = _ByValue(sink := io.BytesIO(), 5)
    pickler.fast, pickler.known = True, known
    try:
        pickler.dump(value)
    except Exception:
        return os.urandom(20) if strict else b""
    return hashlib.sha1(sink.getbuffer(), usedforsecurity=False).digest()


def alike(old: Any, new: Any) -> bool:
    """Return whether the two are one object, or have the same type and value."""
    if type(old) is type(new) and isinstance(old, tuple):
        return len(old) == len(new) and all(map(alike, old, new))
    if type(old).__name__ != type(new).__name__:  # `itertuples` makes its class anew each time.
        return False
    return old is new or value_digest(old) == value_digest(new)
