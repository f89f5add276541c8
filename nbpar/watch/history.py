"""What the samples say over time: sparklines, and warnings of a limit that is coming."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Collection

from nbpar import units
from nbpar.system.usage import DESCRIPTORS

from .sampler import Sample
from .trends import Series

Topic = str

#: Less growth than this is not a leak, and a limit further away than this is not news.
_MEMORY, _FDS = 24 << 20, 16
_HORIZON = 6 * 3600.0
#: After this long with no run, the notebook's own growth is the user loading data.
_BREAK = 10.0
_LINGER = 4.0


class SampleHistory:
    """Time stands still between runs, so that growth from one epoch to the next adds up."""

    def __init__(self) -> None:
        self._series: defaultdict[tuple[int, str], Series] = defaultdict(Series)
        self._clock = 0.0
        self._raised: dict[Topic, tuple[float, str]] = {}
        self._last = time.monotonic()

    def drop_warnings(self) -> None:
        """They were about a run that is over. What still climbs will be found again."""
        self._raised = {}

    def add(self, sample: Sample, loading: Collection[int] = ()) -> None:
        """A process that is ``loading`` its data grows steadily, and is not leaking."""
        gap, root = time.monotonic() - self._last, sample.tree.root
        if gap < 0.15:
            return
        if gap > 1.5:
            self.drop_warnings()
        self._clock, self._last = self._clock + min(gap, 1.5), self._last + gap
        for key in list(self._series):
            if key[0] not in sample.processes or (key[0] == root and gap > _BREAK):
                del self._series[key]
        for pid, process in sample.processes.items():
            if pid in loading:
                continue
            family = [pid] if pid == root else sample.tree.below([pid])
            together = sum(
                sample.processes[p].private_bytes for p in family if p in sample.processes
            )
            for kind, value in (
                ("own", process.private_bytes),
                ("family", together),
                ("fds", process.fds),
            ):
                self._series[pid, kind].add(self._clock, value)

    def sparkline(self, pid: int) -> list[int]:
        series = self._series.get((pid, "own"))
        return [value >> 18 for value in series.last(30)] if series else []

    def _rate(self, pid: int, kind: str, least: int) -> float | None:
        series = self._series.get((pid, kind))
        return series.climb(least) if series else None

    def warnings(self, sample: Sample, names: dict[int, str], room: int) -> dict[Topic, str]:
        """``names`` are the processes whose families to look at; ``room`` is the memory left."""
        found = {}
        rates = {pid: rate for pid in names if (rate := self._rate(pid, "family", _MEMORY))}
        if rates and (left := max(0, room) / (total := sum(rates.values()))) < _HORIZON:
            found["memory"] = (
                f"Memory keeps climbing in {_listed([names[p] for p in sorted(rates, key=lambda p: -rates[p])])}: "
                f"{units.size(total)} a second. At this rate it reaches the limit in {units.duration(left)}."
            )
        leaks = []
        for pid, process in sample.processes.items():
            if rate := self._rate(pid, "fds", _FDS):
                left = ((process.fd_limit or 1 << 24) - process.fds) / rate
                leaks.append((left, names.get(pid, f"process {pid}"), rate, process))
        if leaks:
            leaks.sort(key=lambda leak: leak[0])
            left, _, rate, process = leaks[0]
            found["descriptors"] = (
                f"{DESCRIPTORS} keep climbing in {_listed([leak[1] for leak in leaks])}: {process.fds:,} open, {rate:.0f} more a second."
            )
            if process.fd_limit:
                found["descriptors"] += (
                    f" At this rate they reach the limit of {process.fd_limit:,} in {units.duration(left)}."
                )
        # Growth in steps slips in and out of the test, and a warning must stay to be read.
        self._raised |= {topic: (self._clock, text) for topic, text in found.items()}
        return {t: text for t, (when, text) in self._raised.items() if self._clock - when < _LINGER}


def _listed(names: list[str]) -> str:
    if len(names) > 2:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(names)
