"""The owner of one descriptor, or of one Windows handle."""

from __future__ import annotations

import sys
from collections.abc import Callable

if sys.platform == "win32":
    from _winapi import CloseHandle as _close
else:
    from os import close as _close


class Handle:
    """Something open that a channel can carry. It closes with its last reference."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: int) -> None:
        self.value = value

    def detach(self) -> int:
        value, self.value = self.value, -1
        return value

    # `_close` is bound early because this module may be gone when the interpreter exits.
    def close(self, _close: Callable[[int], None] = _close) -> None:
        if (value := self.detach()) >= 0:
            _close(value)

    __del__ = close
