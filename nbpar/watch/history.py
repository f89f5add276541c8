"""This module keeps each process's recent private memory, for the dashboard's sparklines."""

import time
from collections import deque

from .sampler import Sample

_POINTS = 30
_LEAST_GAP = 0.15


class SampleHistory:
    """This holds the latest readings of each live process."""

    def __init__(self) -> None:
        self._recent: dict[int, deque[int]] = {}
        self._last = 0.0

    def add(self, sample: Sample) -> None:
        if (now := time.monotonic()) - self._last < _LEAST_GAP:
            return
        self._last, known = now, self._recent
        self._recent = {pid: known.get(pid) or deque(maxlen=_POINTS) for pid in sample.processes}
        for pid, process in sample.processes.items():
            self._recent[pid].append(process.private_bytes >> 18)

    def sparkline(self, pid: int) -> list[int]:
        return list(self._recent.get(pid, ()))
