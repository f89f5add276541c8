"""This module finds how many CPUs and how much memory this process may really use."""

import functools
import math
import os
import sys
from typing import NamedTuple

import psutil

from . import cgroups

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

    @property
    def margin(self) -> int:
        """The bytes to keep free, so that there is time to act before the system does."""
        return min(max(self.limit // 20, 64 << 20), 1 << 30)

    @property
    def spare(self) -> int:
        return self.limit - self.used - self.margin


def memory() -> Memory:
    """Return the container's memory or the machine's, whichever will run out first."""
    whole = psutil.virtual_memory()
    options = [Memory(whole.total, whole.total - whole.available, "machine")]
    if group := cgroups.memory_use(whole.total):
        options.append(Memory(*group, "container"))
    return min(options, key=lambda option: option.spare)
