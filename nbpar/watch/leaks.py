"""This module decides which growth in one run deserves a warning, and words that warning.

Nearly every process grows for a while: it imports, warms its allocator, fills a cache, or builds
what it will return. A rule that only looks for a rise therefore warns of most runs. Here a rise
must pass three more tests.

- It is not one item's work. It lasts for several items, or for far longer than any item has.
- It is too large to be a warm-up, unless little room is left.
- Continued until the run ends, it takes half of what is left. A rise is never continued for more
  than a fixed multiple of the time that it has been seen.

The kernel is meant to collect results, so its growth counts only if it will use up all the room.
What remains is that a cache which fills steadily, or one long item that loads hundreds of MiB, looks
like a leak until it stops. The rule sees only `Observation`s, so recorded runs can be replayed.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

from nbpar import units
from nbpar.system.usage import DESCRIPTORS
from .trends import Climb, Series

#: Less growth than this is noise.
_LEAST_BYTES, _LEAST_FDS = 16 << 20, 16
#: Less than this may be a warm-up, such as a library's cache of plans.
_WARM_UP_BYTES, _WARM_UP_FDS = 256 << 20, 48
#: Fewer bytes are enough if they still come after so many items, in a run of known length.
_LASTING_BYTES, _LASTING_ITEMS = 64 << 20, 40
#: A rise inside one item must last this many seconds, unless the limit is near.
_SECONDS_IN_ONE_ITEM = 8.0
#: A rise is continued for at most this many times its own length. Within the second, it is urgent.
_FORECAST, _URGENT = 200, 4
#: This many more descriptors matter whatever the limit, since select() then fails.
_MANY_FDS = 1024
#: Growth in steps is detected only now and then, so a warning stays long enough to be read.
_KEEP_FOR = 4.0
_LEAST_GAP, _LONGEST_GAP, _JUDGE_EVERY = 0.15, 1.5, 1.0


class ProcessReading(NamedTuple):
    """These are one process's figures, without what nbpar itself holds open."""

    pid: int
    name: str
    #: A worker's bytes include its descendants', whose own are given as 0.
    memory: int
    fds: int
    fd_limit: int | None
    #: This number changes whenever an item ends.
    item: int
    is_importing: bool = False
    #: Whether it is unpickling what nbpar has sent it.
    is_loading: bool = False


class Observation(NamedTuple):
    """This is what the rule needs to know of a run at one moment."""

    when: float
    kernel: ProcessReading
    workers: list[ProcessReading]
    #: The bytes by which the workers may still grow, and by which the kernel may.
    room: int
    kernel_room: int
    seconds_left: float | None
    #: Whether the kernel holds the results for the end of the run.
    collects_results: bool


class _Process:
    """This holds one process's past in the run."""

    def __init__(self, now: float, reading: ProcessReading) -> None:
        self.latest, self.memory, self.fds = reading, Series(), Series()
        self._began = self._item_began = self._now = now
        self._items = self._imported = 0

    def add(self, now: float, reading: ProcessReading) -> None:
        if reading.is_loading:
            return
        if reading.is_importing or self.latest.is_importing:
            self._imported += reading.memory - self.latest.memory
        if reading.item != self.latest.item:
            self._items, self._item_began = self._items + 1, now
        self.latest, self._now = reading, now
        self.memory.add(now, reading.memory - self._imported)
        self.fds.add(now, reading.fds)

    def is_in_one_item(self, climb: Climb) -> bool:
        return not self._items or self._now - self._item_began > climb.seconds / 2

    def outlasts_items(self, climb: Climb, room: float) -> bool:
        """Return whether the climb has gone on for too long to be an item's own work."""
        if climb.seconds < 4 * (self._item_began - self._began) / max(1, self._items):
            return False
        is_urgent = room < climb.rate * climb.seconds * _URGENT
        return is_urgent or climb.seconds >= _SECONDS_IN_ONE_ITEM or not self.is_in_one_item(climb)

    def matters(self, climb: Climb, room: float, left: float | None, *, is_memory: bool) -> bool:
        """Return whether the climb is past the warm-up, and will take half of ``room`` in time."""
        if self.is_in_one_item(climb):
            left = None  # The other items say nothing of how long this one takes.
        warm_up = _WARM_UP_FDS
        if is_memory:
            is_lasting = left is not None and self._items >= _LASTING_ITEMS
            warm_up = _LASTING_BYTES if is_lasting else _WARM_UP_BYTES
        ahead = min(climb.seconds * _FORECAST, math.inf if left is None else left)
        return (
            self.outlasts_items(climb, room)
            and climb.grown >= min(warm_up, room / 8)
            and climb.rate * ahead >= room / 2
        )


class LeakFinder:
    """This follows one run, and has its current warnings by topic."""

    def __init__(self) -> None:
        self.warnings: dict[str, str] = {}
        self._processes: dict[int, _Process] = {}
        self._found: dict[str, tuple[float, str]] = {}
        self._last: float | None = None
        self._clock = self._judged = 0.0

    def add(self, seen: Observation) -> None:
        gap = _LEAST_GAP if self._last is None else seen.when - self._last
        if gap < _LEAST_GAP:
            return
        # The clock skips the time that the machine was suspended.
        self._clock, self._last = self._clock + min(gap, _LONGEST_GAP), seen.when
        known, self._processes = self._processes, {}
        for reading in (seen.kernel, *seen.workers):
            process = known.get(reading.pid) or _Process(self._clock, reading)
            self._processes[reading.pid] = process
            process.add(self._clock, reading)
        if self._clock - self._judged >= _JUDGE_EVERY:
            self._judge(seen)

    def _judge(self, seen: Observation) -> None:
        now = self._judged = self._clock
        kernel, *workers = self._processes.values()
        texts = {
            "memory": _workers_memory(workers, seen) or _kernel_memory(kernel, seen),
            "descriptors": _descriptors(self._processes.values(), seen.seconds_left),
        }
        self._found |= {topic: (now, text) for topic, text in texts.items() if text}
        self.warnings = {t: text for t, (at, text) in self._found.items() if now - at < _KEEP_FOR}


def _workers_memory(workers: list[_Process], seen: Observation) -> str | None:
    rising = {worker: rate for worker in workers if (rate := worker.memory.climb(_LEAST_BYTES))}
    room, left = max(0, seen.room), seen.seconds_left

    def leak_rate(worker: _Process) -> float | None:
        share = room * rising[worker] / sum(rising.values())
        return worker.memory.climb(
            _LEAST_BYTES, lambda climb: worker.matters(climb, share, left, is_memory=True)
        )

    if not (rates := {worker: rate for worker in rising if (rate := leak_rate(worker))}):
        return None
    names = [worker.latest.name for worker in sorted(rates, key=lambda worker: -rates[worker])]
    return _memory_warning(_listed(names), sum(rates.values()), room)


def _kernel_memory(kernel: _Process, seen: Observation) -> str | None:
    room = max(0, seen.kernel_room)

    def fills_the_room(climb: Climb) -> bool:
        ahead = climb.seconds * _URGENT
        if seen.seconds_left is not None:
            ahead = min(climb.seconds * _FORECAST, seen.seconds_left)
        is_the_runs = kernel.outlasts_items(climb, room) and not kernel.is_in_one_item(climb)
        return is_the_runs and climb.rate * ahead >= room

    if not (rate := kernel.memory.climb(_LASTING_BYTES, fills_the_room)):
        return None
    if not seen.collects_results:
        return _memory_warning(kernel.latest.name, rate, room)
    return (
        f"The results take {units.size(rate)} more a second, and will fill the memory in "
        f"{units.duration(room / rate)}. Return less from each item, or use to= or nbpar.imap."
    )


def _memory_warning(where: str, rate: float, room: int) -> str:
    return (
        f"Memory keeps climbing in {where}: {units.size(rate)} a second. "
        f"At this rate it reaches the limit in {units.duration(room / rate)}."
    )


def _descriptors(processes: Iterable[_Process], left: float | None) -> str | None:
    def leak_rate(process: _Process) -> float | None:
        fds, limit = process.latest.fds, process.latest.fd_limit
        room = max(0, min(limit or math.inf, fds + 2 * _MANY_FDS) - fds)
        return process.fds.climb(
            _LEAST_FDS, lambda climb: process.matters(climb, room, left, is_memory=False)
        )

    leaks = [(process.latest, rate) for process in processes if (rate := leak_rate(process))]
    if not leaks:
        return None
    leaks.sort(key=lambda leak: ((leak[0].fd_limit or 1 << 24) - leak[0].fds) / leak[1])
    (worst, rate), where = leaks[0], _listed([reading.name for reading, _ in leaks])
    text = f"{DESCRIPTORS} keep climbing in {where}: {worst.fds:,} open, {rate:.0f} more a second."
    if limit := worst.fd_limit:
        soon = units.duration(max(0, limit - worst.fds) / rate)
        text += f" At this rate they reach the limit of {limit:,} in {soon}."
    return text


def _listed(names: list[str]) -> str:
    if len(names) > 2:
        return f"{names[0]} and {len(names) - 1} others"
    return " and ".join(names)
