"""This module defines the owner of one descriptor, or of one Windows handle."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable

from .finalizers import Releaser

if sys.platform == "win32":
    from _winapi import CloseHandle as _close
else:
    from os import close as _close


class Handle(Releaser):
    """This is an open descriptor that a channel can carry. It closes with its last reference."""

    __slots__ = ("__weakref__", "_open", "value")

    def __init__(self, value: int) -> None:
        self.value = value
        self._open = [value] if value >= 0 else []
        self._release = functools.partial(list, map(_close, self._open))

    @classmethod
    def opened(cls, opener: Callable[..., int], *args: object) -> Handle:
        """Return ``Handle(opener(*args))``, with no gap in which an interrupt could leak it."""
        handle = cls(-1)
        handle._open.extend(itertools.starmap(opener, [args]))
        [handle.value] = handle._open
        if handle.value < 0:
            handle.detach()
        return handle

    def detach(self) -> int:
        value, self.value = self.value, -1
        self._open.clear()
        return value

    def close(self) -> None:
        self.value = -1
        self._release()
