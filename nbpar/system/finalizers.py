"""Finalizers that an interrupt cannot defeat.

Python drops an interrupt that lands in a finalizer, along with the rest of that finalizer. Freeing
large data takes a while, so that is just where one is likely to land.
"""

from __future__ import annotations

import _thread
import operator
from collections.abc import Callable


class Releaser:
    """Calls ``release`` when it is gone. If that runs no Python code, it cannot be interrupted."""

    __slots__ = ("_release",)

    def __init__(self, release: Callable[[], object]) -> None:
        self._release = release

    __del__ = property(operator.attrgetter("_release"))


def run_finalizer(release: Callable[[], object]) -> None:
    """For one that needs Python code. An interrupt during it is raised again a moment later."""
    try:
        release()
    except KeyboardInterrupt:
        _thread.start_new_thread(_thread.interrupt_main, ())
