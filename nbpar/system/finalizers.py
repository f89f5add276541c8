"""This module provides finalizers that an interrupt cannot defeat.

Python drops an interrupt that lands in a finalizer, along with the rest of that finalizer. Freeing
large data takes a while, so that is just where one is likely to land.
"""

import _thread
import operator
from collections.abc import Callable


class Releaser:
    """This calls ``release`` when it is freed. If that is C code, no interrupt can land in it."""

    __slots__ = ("_release",)

    def __init__(self, release: Callable[[], object]) -> None:
        self._release = release

    __del__ = property(operator.attrgetter("_release"))


def run_finalizer(release: Callable[[], object]) -> None:
    """Run a finalizer that is Python code, and raise any interrupt again a moment later."""
    try:
        release()
    except KeyboardInterrupt:
        _thread.start_new_thread(_thread.interrupt_main, ())
