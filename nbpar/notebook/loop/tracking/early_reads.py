"""A worker may read an element of carried state early, and the kernel then confirms the read."""

import hashlib
import io
import os
import pickle
from typing import Any, NamedTuple

from . import objects
from .object_state import is_table


class _ByValue(pickle.Pickler):
    """This leaves out what differs between processes: layout, sharing, and where classes live."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj.__module__ == "__main__":
            return type, (obj.__qualname__,)
        if objects.is_one_of(obj, "torch", "Tensor"):
            return tuple, ((str(obj.dtype), obj.detach().cpu().numpy()),)
        if objects.is_one_of(obj, "pandas", "Series"):
            return tuple, ((obj.name, str(obj.dtype), obj.index.to_numpy(), obj.to_numpy()),)
        if objects.is_one_of(obj, "pandas", "DataFrame"):
            return tuple, ([column for _, column in obj.items()],)
        if objects.is_one_of(obj, "numpy", "ndarray"):
            data = obj.tolist() if obj.dtype.hasobject else obj.tobytes()
            return tuple, ((str(obj.dtype), obj.shape, data),)
        if objects.nature(type(obj)) == objects.CONTAINER and type(obj).__module__ != "builtins":
            return tuple, ((type(obj).__name__, objects.contents(obj)),)
        return NotImplemented


def value_digest(value: Any) -> bytes:
    """Return a digest that is the same, in any two processes, only for equal values."""
    pickler = _ByValue(sink := io.BytesIO(), 5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except Exception:
        return os.urandom(20)
    return hashlib.sha1(sink.getbuffer(), usedforsecurity=False).digest()


def element(namespace: dict[str, Any], name: str, indexer: str, key: Any) -> Any:
    whole = namespace[name]
    if isinstance(whole, dict) and key not in whole:
        raise KeyError(key)  # A defaultdict would add it.
    return (getattr(whole, indexer) if indexer else whole)[key]


def can_go_stale(value: Any) -> bool:
    """Return whether a later write to the container could show in a value taken from it."""
    parts = objects.walk([value], stop=objects.is_sealed)
    return any(objects.is_data(part) and not is_table(part) for part in parts)


class EarlyRead(NamedTuple):
    """This is a worker's read of ``name[key]`` or ``name.indexer[key]``, and what it found."""

    name: str
    indexer: str
    key: Any
    digest: bytes

    def is_current(self, namespace: dict[str, Any]) -> bool:
        try:
            return value_digest(element(namespace, *self[:3])) == self.digest
        except Exception:
            return False
