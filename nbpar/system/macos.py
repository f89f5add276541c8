"""This module tells how much of a Mac's memory is in use.

macOS compresses and swaps early, to keep its count of available memory high. That count therefore
says little, and stays above any margin while the machine slows to a halt. Other programs' idle
pages give way cheaply, so memory is taken to be full only when one of these holds:

- This process and its descendants need all the memory that is not wired. Their footprints include
  their compressed and swapped pages, so a leak does not level off.
- The system reports critical memory pressure.
- It reports some pressure, and the disk has no room for more swap files.
"""

import ctypes
import enum
import functools
import os
import tempfile
import time

import psutil

from .tree import Tree

#: A swap file takes 1 GiB, and the system needs some of the disk too.
DISK_RESERVE = 2 << 30


class Pressure(enum.IntEnum):
    """These are the levels of memory pressure, which Activity Monitor shows as colours."""

    NORMAL = 1
    WARNING = 2
    CRITICAL = 4


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def footprint(pid: int) -> int:
    """Return a process's anonymous memory, compressed or not. It is 0 if the process is gone."""
    usage = (ctypes.c_uint64 * 12)()  # In rusage_info_v0, ri_phys_footprint is the tenth word.
    return 0 if _libc().proc_pid_rusage(pid, 0, usage) else int(usage[9])


def pressure() -> int:
    """Return the system's `Pressure`. A sandbox that refuses the call leaves it at normal."""
    level, size = (ctypes.c_uint32 * 1)(Pressure.NORMAL), (ctypes.c_size_t * 1)(4)
    name = b"kern.memorystatus_vm_pressure_level"
    _libc().sysctlbyname(name, level, size, None, ctypes.c_size_t(0))
    return int(level[0])


def free_disk() -> int:
    """Return the free bytes on the disk that holds the segments, and usually the swap files."""
    return psutil.disk_usage(tempfile.gettempdir()).free


@functools.lru_cache(maxsize=1)
def _family(pid: int, _period: int) -> list[int]:
    """Return a process and its descendants. Listing them is slow, so it is done once a period."""
    return Tree(pid).below([pid])


def memory_use(total: int, wired: int) -> tuple[int, str]:
    """Return the bytes that count as used, and the reason if the system says that none is left."""
    level = pressure()
    if level >= Pressure.CRITICAL:
        return total, "macOS reports critical memory pressure"
    if level >= Pressure.WARNING and free_disk() < DISK_RESERVE:
        return total, "macOS is short of memory, and the disk has no room to swap"
    return wired + sum(map(footprint, _family(os.getpid(), int(time.monotonic())))), ""
