"""This decorator keeps the garbage collector out of pickling.

A large pickle makes objects by the hundred thousand and frees none until it ends. Each full
collection that they set off walks the whole notebook for nothing, which can double the time.
"""

import functools
import gc
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def paused(function: Callable[P, T]) -> Callable[P, T]:
    @functools.wraps(function)
    def without_collections(*args: P.args, **kwargs: P.kwargs) -> T:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return without_collections
