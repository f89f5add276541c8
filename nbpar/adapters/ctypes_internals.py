"""This adapter reads the array and pointer types that ctypes makes on demand."""

import ctypes
import operator
from typing import Any


def call_that_makes(kind: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the function and arguments that give such a type, or None for any other class."""
    if kind.__bases__ == (ctypes.Array,) and kind.__name__.endswith(f"Array_{kind._length_}"):
        return operator.mul, (kind._type_, kind._length_)
    if kind.__bases__ == (ctypes._Pointer,) and kind.__name__.startswith("LP_"):
        return ctypes.POINTER, (kind._type_,)
    return None
