"""How many CPUs this process may really use."""

from __future__ import annotations

import functools
import math
import os
import sys

import psutil

from . import cgroups

_quota = functools.cache(cgroups.cpu_quota)


def granted_cpus() -> int:
    """The CPUs that affinity and the container's quota allow."""
    if sys.platform == "linux":
        visible = len(os.sched_getaffinity(0))
    elif sys.platform == "win32":
        visible = len(psutil.Process().cpu_affinity())
    else:
        visible = os.cpu_count() or 1
    return max(1, min(visible, math.ceil(_quota() or visible)))
