"""This module lets `np.nan` arrive as that very object.

pandas marks a missing text with it, and code tests for it with ``x is np.nan`` or ``x in [np.nan]``.
But it is a plain float, so pickle makes a new one, and offers no cheap way to step in. A marker is
therefore put in its place, wherever nbpar has the values in its hands.

The hole is an `np.nan` inside one of the user's own lists, dicts or objects.
"""

import itertools
import operator
import pkgutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _Marker:
    def __reduce__(self) -> Any:
        return pkgutil.resolve_name, ("numpy:nan",)


_MARKER = _Marker()


def marked(values: Sequence[Any]) -> Sequence[Any]:
    """Return what to pickle for the values. It is a new list if `np.nan` is among them."""
    nan = getattr(sys.modules.get("numpy"), "nan", _MARKER)
    if type(values) is range or not any(map(operator.is_, values, itertools.repeat(nan))):
        return values
    return [_MARKER if value is nan else value for value in values]
