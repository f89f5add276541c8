"""This module keeps past samples, for sparklines and for warnings that a limit is approaching."""

import time
from collections import defaultdict
from collections.abc import Collection

from nbpar import units
from nbpar.system.usage import DESCRIPTORS
from .sampler import Sample
from .trends import Series

Topic = str

#: Less growth than this is not a leak, and a limit more seconds away than this gets no warning.
_LEAK_BYTES, _LEAK_FDS = 24 << 20, 16
_HORIZON = 6 * 3600.0
#: After this many seconds with no run, the kernel's own growth is the user loading data.
_IDLE_GAP = 10.0
_KEEP_FOR = 4.0


class SampleHistory:
    """This holds past readings. Its clock stops between runs, so growth over epochs adds up."""

    def __init__(self) -> None:
        self._series: defaultdict[tuple[int, str], Series] = defaultdict(Series)
        self._clock = 0.0
        self._shown: dict[Topic, tuple[float, str]] = {}
        self._last = time.monotonic()

    def drop_warnings(self) -> None:
        """Forget the warnings of a run that is over. What still climbs will be found again."""
        self._shown = {}

    def add(self, sample: Sample, loading: Collection[int] = ()) -> None:
        """Record a sample, except of processes that are ``loading`` data, which is not a leak."""
        gap, root = time.monotonic() - self._last, sample.tree.root
        if gap < 0.15:
            return
        if gap > 1.5:
            self.drop_warnings()
        self._clock, self._last = self._clock + min(gap, 1.5), self._last + gap
        for key in list(self._series):
            if key[0] not in sample.processes or (key[0] == root and gap > _IDLE_GAP):
                del self._series[key]
        for pid, process in sample.processes.items():
            if pid in loading:
                continue
            subtree = [pid] if pid == root else sample.tree.below([pid])
            total = sum(sample.processes[p].private_bytes for p in subtree if p in sample.processes)
            self._series[pid, "own"].add(self._clock, process.private_bytes)
            self._series[pid, "subtree"].add(self._clock, total)
            self._series[pid, "fds"].add(self._clock, process.fds)

    def sparkline(self, pid: int) -> list[int]:
        series = self._series.get((pid, "own"))
        return [value >> 18 for value in series.last(30)] if series else []

    def _rate(self, pid: int, kind: str, least: int) -> float | None:
        series = self._series.get((pid, kind))
        return series.climb(least) if series else None

    def warnings(self, sample: Sample, names: dict[int, str], room: int) -> dict[Topic, str]:
        """Describe what keeps climbing, given the processes to name and the bytes that are left."""
        found = {}
        rates = {pid: rate for pid in names if (rate := self._rate(pid, "subtree", _LEAK_BYTES))}
        if rates and (left := max(0, room) / (total := sum(rates.values()))) < _HORIZON:
            where = _listed([names[pid] for pid in sorted(rates, key=lambda pid: -rates[pid])])
            found["memory"] = (
                f"Memory keeps climbing in {where}: {units.size(total)} a second. "
                f"At this rate it reaches the limit in {units.duration(left)}."
            )
        leaks = []
        for pid, process in sample.processes.items():
            if rate := self._rate(pid, "fds", _LEAK_FDS):
                left = ((process.fd_limit or 1 << 24) - process.fds) / rate
                leaks.append((left, names.get(pid, f"process {pid}"), rate, process))
        if leaks:
            leaks.sort(key=lambda leak: leak[0])
            left, _, rate, process = leaks[0]
            where = _listed([leak[1] for leak in leaks])
            text = f"keep climbing in {where}: {process.fds:,} open, {rate:.0f} more a second."
            if limit := process.fd_limit:
                soon = units.duration(left)
                text += f" At this rate they reach the limit of {limit:,} in {soon}."
            found["descriptors"] = f"{DESCRIPTORS} {text}"
        # Growth in steps is detected only now and then, so a warning stays long enough to be read.
        self._shown |= {topic: (self._clock, text) for topic, text in found.items()}
        return {t: text for t, (at, text) in self._shown.items() if self._clock - at < _KEEP_FOR}


def _listed(names: list[str]) -> str:
    if len(names) > 2:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(names)
