"""This module samples the memory, CPU and descriptors of a process and its descendants."""

import contextlib
import os
import time
from dataclasses import dataclass

import psutil

from nbpar.system import usage
from nbpar.system.smaps import ExactMemory
from nbpar.system.tree import Tree

#: Exact memory readings may take this share of the time. One takes 10 ms for each mapped GiB.
_EXACT_SHARE = 0.005
_FIRST_READINGS = 8


@dataclass(frozen=True)
class ProcessStats:
    """These are one process's figures.

    Attributes:
        pid: Its id. It also has a ``parent``, a ``name``, a ``state`` and a ``cpu_percent``.
        private_bytes: Its memory without shared data and mapped files, which are ``shared_bytes``.
            The kernel's includes the segments that its results arrived in.
        fds: Its open descriptors (handles on Windows). ``fd_limit`` is their limit, or None.
        rank: The rank that a worker has or last had, and None for any other process.
        gpu_memory: The bytes that torch holds on GPUs in a worker, without its CUDA context.
    """

    pid: int
    parent: int
    name: str
    state: str
    cpu_percent: float
    private_bytes: int
    shared_bytes: int
    fds: int
    fd_limit: int | None
    rank: int | None = None
    gpu_memory: int = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, gpu_memory=state.get("gpu_memory", 0))  # Old stores lack it.


@dataclass(frozen=True)
class Sample:
    """These are the figures of every live process in a tree, at one moment."""

    tree: Tree
    processes: dict[int, ProcessStats]
    #: This maps a pid to its proportional shares of the memory outside segments, and inside them.
    shares: dict[int, tuple[int, int]]

    def memory(self, pids: list[int], segments: int) -> int:
        """Return what these processes use together, given the size of the segments sent to them."""
        shares = [self.shares[pid] for pid in pids if pid in self.shares]
        return sum(own for own, _ in shares) + max(segments, sum(mapped for _, mapped in shares))


class _Tracked:
    def __init__(self, pid: int) -> None:
        self.process = psutil.Process(pid)
        self.cpu: tuple[float, float] | None = None
        self.percent = 0.0
        self.exact: ExactMemory | None = None
        self.anonymous_at_exact = 0
        self.read_at = 0.0

    def read_exactly(self) -> None:
        self.read_at = time.monotonic()
        with contextlib.suppress(psutil.Error, OSError):
            self.exact = usage.exact(self.process)
            self.anonymous_at_exact = usage.quick(self.process)[0]

    def read(self, parent: int, held: int) -> tuple[ProcessStats, tuple[int, int]]:
        process = self.process
        with process.oneshot():
            times, name, state = process.cpu_times(), usage.program(process), process.status()
            anonymous, resident = usage.quick(process)
            fds, limit = usage.descriptors(process)
        now, spent = time.monotonic(), times.user + times.system
        if self.cpu is None:
            self.percent = 100 * spent / max(0.1, time.time() - process.create_time())
            self.cpu = now, spent
        elif now - self.cpu[0] > 0.15:  # The system counts in hundredths of a second.
            self.percent, self.cpu = 100 * (spent - self.cpu[1]) / (now - self.cpu[0]), (now, spent)
        # Since the last exact reading, what the process allocated or freed was its own.
        exact = self.exact or ExactMemory(0, 0, 0)
        grown = anonymous - self.anonymous_at_exact
        private = min(resident, max(0, exact.private + grown)) + held
        pid, shared = process.pid, max(0, resident - private)
        stats = ProcessStats(pid, parent, name, state, self.percent, private, shared, fds, limit)
        return stats, (max(private, exact.share + grown + held), max(0, exact.segment_share - held))


class Sampler:
    """This takes samples. It spreads the slow, exact memory readings out over time."""

    def __init__(self) -> None:
        self._tracked: dict[int, _Tracked] = {}
        self._exact_after = 0.0
        #: The CPU seconds that the latest sample spent on exact readings.
        self.exact_seconds = 0.0

    def sample(self, tree: Tree, *, exact: bool = False, held: int = 0) -> Sample:
        """Read every process. Without ``exact``, estimate memory from earlier exact readings.

        ``held`` is the size of the segments that only the root holds. The system counts a segment's
        page for a process only once that process has touched it.
        """
        parents = {tree.root: os.getppid(), **tree.parents}
        known, self._tracked = self._tracked, {}
        for pid in parents:
            with contextlib.suppress(psutil.Error):
                self._tracked[pid] = known.get(pid) or _Tracked(pid)
        self._read_exactly(exact)
        processes, shares = {}, {}
        for pid, tracked in self._tracked.items():
            with contextlib.suppress(psutil.Error, OSError):
                stats, share = tracked.read(parents[pid], held if pid == tree.root else 0)
                if stats.state != psutil.STATUS_ZOMBIE:
                    processes[pid], shares[pid] = stats, share
        return Sample(tree, processes, shares)

    def _read_exactly(self, everything: bool) -> None:
        due = sorted(self._tracked.values(), key=lambda tracked: tracked.read_at)
        began = time.monotonic()
        if not everything:
            unread = [tracked for tracked in due[:_FIRST_READINGS] if not tracked.read_at]
            due = unread or (due[:1] if began >= self._exact_after else [])
        spent = time.thread_time()
        for tracked in due:
            tracked.read_exactly()
        self.exact_seconds = time.thread_time() - spent
        if due:
            self._exact_after = began + min(30.0, self.exact_seconds / _EXACT_SHARE)
