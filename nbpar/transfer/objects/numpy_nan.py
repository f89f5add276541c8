"""This module lets `np.nan` arrive as that very object.

pandas marks a missing text with it, and code tests for it with ``x is np.nan`` or ``x in [np.nan]``.
But it is a plain float, so pickle makes a new one. Pickle's only hook for floats costs a Python call
for every object. A marker is therefore put in its place, in the sequences that nbpar builds and in
tuples, for which a copy serves as well.

The hole is an `np.nan` inside one of the user's own lists, sets, dicts or objects.
"""

import itertools
import operator
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

#: Tuples are searched this deep. joblib's arguments are a tuple inside a task's tuple.
_TUPLE_DEPTH = 2


@dataclass(frozen=True)
class _Marker:
    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, ("numpy:nan",)


_MARKER = _Marker()


def _holds(values: Sequence[Any], nan: float, depth: int) -> bool:
    if any(map(operator.is_, values, itertools.repeat(nan))):
        return True
    if not depth or tuple not in map(type, values):
        return False
    inner = itertools.chain.from_iterable([value for value in values if type(value) is tuple])
    return _holds(list(inner), nan, depth - 1)


def _replaced(value: Any, nan: float, depth: int) -> Any:
    if depth and type(value) is tuple and _holds(value, nan, depth - 1):
        return tuple(_replaced(member, nan, depth - 1) for member in value)
    return _MARKER if value is nan else value


def marked(sent: Any) -> Any:
    """Return what to pickle in the place of a list of values, or of one value."""
    if (nan := getattr(sys.modules.get("numpy"), "nan", None)) is None:
        return sent
    if type(sent) is list and _holds(sent, nan, _TUPLE_DEPTH):
        return [_replaced(value, nan, _TUPLE_DEPTH) for value in sent]
    return _replaced(sent, nan, _TUPLE_DEPTH)
