"""Names that identify a cell-defined class in every process that has a copy of it."""

from __future__ import annotations

import os
import weakref
from collections.abc import Container

_names: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
_copies: weakref.WeakSet[type] = weakref.WeakSet()


def name_of(kind: type) -> str:
    name = _names.setdefault(kind, os.urandom(12).hex())
    _classes.setdefault(name, kind)
    return name


def find(name: str) -> type | None:
    return _classes.get(name)


def require(name: str, qualname: str) -> type:
    if (kind := find(name)) is None:
        raise LookupError(f"this process does not have the class {qualname}")
    return kind


def adopt(name: str, kind: type, *, copy: bool) -> None:
    """``copy`` says that the class came from the process that started this one."""
    _names[kind], _classes[name] = name, kind
    if copy:
        _copies.add(kind)


def is_copy(kind: type) -> bool:
    return kind in _copies and _classes.get(_names[kind]) is kind


def forget_copies(keep: Container[type]) -> None:
    """Have the next run make its classes anew, except those to ``keep``."""
    for kind in list(_copies):
        if kind not in keep:
            _classes.pop(_names[kind], None)
            _copies.discard(kind)
