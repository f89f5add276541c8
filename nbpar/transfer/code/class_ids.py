"""Each class from a cell gets an id, which identifies it in every process that has a copy.

A wrapped function that has to be made again in each process gets one too.
"""

import os
import weakref
from collections.abc import Container

_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()
_arrivals: weakref.WeakSet[type] = weakref.WeakSet()


def id_of(kind: type) -> str:
    class_id = _ids.setdefault(kind, os.urandom(12).hex())
    _classes.setdefault(class_id, kind)
    return class_id


def class_with_id(class_id: str) -> type | None:
    return _classes.get(class_id)


def require(class_id: str, qualname: str) -> type:
    if (kind := class_with_id(class_id)) is None:
        raise LookupError(f"this process does not have the class {qualname}")
    return kind


def register_class(class_id: str, kind: type, *, copy: bool) -> None:
    """Record a class that has arrived. It is a ``copy`` if this process's starter sent it."""
    _ids[kind], _classes[class_id] = class_id, kind
    _arrivals.add(kind)
    if copy:
        _copies.add(kind)


def has_arrived(kind: type) -> bool:
    """Return whether this process made a class from a message, in this run or an earlier one."""
    return kind in _arrivals


def is_copy(kind: type) -> bool:
    return kind in _copies and _classes.get(_ids[kind]) is kind


def forget_copies(keep: Container[type]) -> None:
    """Have the next run make its classes anew, except those to ``keep``."""
    for kind in list(_copies):
        if kind not in keep:
            _classes.pop(_ids[kind], None)
            _copies.discard(kind)
