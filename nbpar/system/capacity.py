"""This module finds how many CPUs and how much memory this process may really use."""

import functools
import math
import os
import sys
from typing import Any, NamedTuple

import psutil

from . import cgroups, macos

if sys.platform == "win32":
    from .windows.memory import commit

#: Windows reserves memory or page file for the whole of a copy-on-write view, in each process.
COMMITS_EACH_VIEW = sys.platform == "win32"

_quota = functools.cache(cgroups.cpu_quota)


def granted_cpus() -> int:
    """Return the number of CPUs that affinity and the container's quota allow."""
    if sys.platform == "linux":
        visible = len(os.sched_getaffinity(0))
    elif sys.platform == "win32":
        visible = len(psutil.Process().cpu_affinity())
    else:
        visible = os.cpu_count() or 1
    return max(1, min(visible, math.ceil(_quota() or visible)))


class Memory(NamedTuple):
    """This is a memory limit, and how much of it is in use by nbpar or anything else."""

    limit: int
    used: int
    source: str  # "container" or "machine"
    #: This explains the figures, if they are not simply those of the memory.
    reason: str = ""
    #: Whether the system would kill the kernel too, and not just one worker.
    kills_all: bool = False
    #: On Windows, the bytes that can still be committed. A segment's readers each commit it.
    commit_spare: int | None = None

    @property
    def margin(self) -> int:
        """The bytes to keep free, so that there is time to act before the system does."""
        if self.kills_all:
            return min(max(self.limit // 8, 128 << 20), 2 << 30)
        return min(max(self.limit // 20, 64 << 20), 1 << 30)

    @property
    def spare(self) -> int:
        return self.limit - self.used - self.margin


def memory() -> Memory:
    """Return the limit on memory that will be reached first."""
    whole: Any = psutil.virtual_memory()
    machine = Memory(whole.total, whole.total - whole.available, "machine")
    if sys.platform == "darwin":
        used, reason = macos.memory_use(whole.total, whole.wired)
        return Memory(whole.total, used, "machine", reason)
    elif sys.platform == "win32":
        promised = Memory(*commit(), "machine", "counting all that Windows has committed")
        return _tightest([machine, promised])._replace(commit_spare=promised.spare)
    else:
        group, kills_all = cgroups.memory_use(whole.total), cgroups.kills_whole_group()
        options = [machine, Memory(*group, "container")] if group else [machine]
        return _tightest([option._replace(kills_all=kills_all) for option in options])


def _tightest(options: list[Memory]) -> Memory:
    return min(options, key=lambda option: option.spare)


def disk_for_segments() -> int | None:
    """Return the bytes of disk that segments may take, or None where they take memory instead."""
    if sys.platform == "darwin":
        # A small segment must not be refused because the disk is nearly full.
        free = macos.free_disk()
        return max(free - macos.DISK_RESERVE, free // 2)
    else:
        return None


def is_under_pressure() -> bool:
    """Return whether the system says that it is short of memory. Only macOS does."""
    if sys.platform == "darwin":
        return macos.pressure() >= macos.Pressure.WARNING
    else:
        return False
