"""This module brings a worker back to about its starting size after a run.

Python starts a collection by counting objects, not bytes, and an idle worker makes none. So a few
cycles that hold large arrays would stay for ever, and count against the next run's limit.

Collecting after every run would slow warm calls: with torch imported it takes a tenth of a second.
Reading the process's size is a thousand times quicker, so the size decides. Much growth is dealt with before
the run ends. A little waits until the worker has been idle for a moment.
"""

import contextlib
import gc
import sys
import time

import psutil

from nbpar import system
from nbpar.system import heap

#: After this much growth, cycles are collected before the run ends.
_COLLECT_BYTES = 32 << 20
#: After this much, free pages are given back too. glibc keeps up to this much for a run's temporary
#: arrays, and the next run would have to fetch those pages again.
_TRIM_BYTES = 64 << 20
#: After this much, both are done once no message has come for this many seconds.
_IDLE_BYTES, _IDLE_SECONDS = 4 << 20, 0.25
#: Between runs that follow each other more quickly than this, the size is not read each time.
_READ_SECONDS = 0.005


class Shrinker:
    """This frees the memory that earlier runs have left in a worker."""

    def __init__(self) -> None:
        self._process = psutil.Process()
        self._size, self._read_at, self._is_size_old = 0, 0.0, False
        #: The worker's size after the last collection, and after it last gave pages back.
        self._collected = self._trimmed = self._measure()

    def end_run(self, *, is_growth_wanted: bool) -> None:
        if is_growth_wanted:
            self._collected = self._measure()  # The garbage, if any, waits for an idle moment.
        self._is_size_old = is_growth_wanted or time.monotonic() - self._read_at < _READ_SECONDS
        if self._is_size_old:
            return
        if self._measure() - self._collected > _COLLECT_BYTES:
            gc.collect()
            self._collected = self._measure()
        if self._size - self._trimmed > _TRIM_BYTES:
            self._trim()
        # The worker may have shrunk by itself, and garbage must not hide in the difference.
        self._trimmed = min(self._trimmed, self._size)
        self._collected = min(self._collected, self._size + _COLLECT_BYTES)

    def while_idle(self, channel: system.Channel) -> None:
        """Free the rest, unless a message comes soon."""
        may_have_grown = self._is_size_old or self._size - self._trimmed > _IDLE_BYTES
        is_idle = may_have_grown and not system.wait([channel], _IDLE_SECONDS)
        if is_idle and self._measure() - self._trimmed > _IDLE_BYTES:
            self.free_all()

    def free_all(self) -> None:
        gc.collect()
        self._trim()

    def _trim(self) -> None:
        if arrow_pool := getattr(sys.modules.get("pyarrow"), "default_memory_pool", None):
            arrow_pool().release_unused()  # pandas keeps its strings there.
        heap.trim()
        self._collected = self._trimmed = self._measure()

    def _measure(self) -> int:
        with contextlib.suppress(OSError, psutil.Error):  # No descriptor may be left.
            self._size = self._process.memory_info().rss
        self._read_at = time.monotonic()
        return self._size
