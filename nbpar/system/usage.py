"""This module reads a process's memory and descriptors, as exactly as each system can tell."""

import contextlib
import ctypes
import functools
import re
import sys
from typing import Any, NamedTuple

import psutil

if sys.platform == "win32":
    from .windows import processes
else:
    import resource

if sys.platform == "linux":
    METHOD = "Private memory (USS) belongs to one process alone. The total (PSS) counts shared data once."
elif sys.platform == "darwin":
    METHOD = "Private memory is macOS's physical footprint. Totals add the shared segments once."
else:
    METHOD = "Private memory is USS where the system tells it. Totals add the shared segments once."
DESCRIPTORS = "Handles" if sys.platform == "win32" else "Descriptors"

_FIELDS = (b"Pss", b"Private_Clean", b"Private_Dirty", b"Anonymous", b"RssShmem")
_FIELD = re.compile(rb"^(%b):\s+(\d+)" % b"|".join(_FIELDS), re.MULTILINE)
_SEGMENT = re.compile(rb" /(?:memfd:|dev/shm/).*\n(?:[A-Z].*\n)+")


class ExactMemory(NamedTuple):
    """This is a process's memory in bytes, from a slow and exact reading."""

    private: int
    #: These are its proportional shares (PSS) of the memory outside segments, and inside them.
    share: int
    segment_share: int


def quick(process: psutil.Process) -> tuple[int, int]:
    """Return the memory that no file or segment backs, and all resident memory. This is fast."""
    info: Any = process.memory_info()
    if sys.platform == "win32":
        # `vms` is the commit charge. Windows also gives it as `private`, which Wine leaves unset.
        return min(info.rss, info.vms), info.rss
    if sys.platform == "darwin":
        return min(info.rss, _footprint(process.pid) or info.rss), info.rss
    return info.rss - getattr(info, "shared", 0), info.rss


def _footprint(pid: int) -> int:
    """Return macOS's count of a process's anonymous memory, or 0. Only root may read its USS."""
    usage = (ctypes.c_uint64 * 12)()  # In rusage_info_v0, ri_phys_footprint is the tenth word.
    return 0 if _libc().proc_pid_rusage(pid, 0, usage) else int(usage[9])


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _drop_traceback(error: OSError) -> None:
    """Break the cycle that psutil leaves with the callers' frames, which may hold a run's data."""
    error.__traceback__ = None


def program(process: psutil.Process) -> str:
    """Return the name of the program that a process runs."""
    try:
        return process.name()
    except OSError as error:  # Wine lacks the call that psutil makes.
        _drop_traceback(error)
        if sys.platform == "win32" and (entry := processes.table().get(process.pid)):
            return entry.name
        raise


def _totals(text: bytes) -> tuple[int, int, int, int]:
    sums = dict.fromkeys(_FIELDS, 0)
    for name, kib in _FIELD.findall(text):
        sums[name] += int(kib) << 10
    pss, clean, dirty, anonymous, shmem = sums.values()
    return pss, clean + dirty, anonymous, shmem


def _read(pid: int, name: str) -> bytes:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return file.read()


def exact(process: psutil.Process) -> ExactMemory:
    """Read a process's memory from its page tables, which is slow when much is mapped."""
    if sys.platform == "linux":
        with contextlib.suppress(FileNotFoundError):
            if _totals(_read(process.pid, "status"))[3] < 1 << 20:
                pss, private, _, _ = _totals(_read(process.pid, "smaps_rollup"))
                return ExactMemory(private, pss, 0)
        # Linux calls a segment's page private while only one worker has read it. Of a segment,
        # only the pages that this process wrote to, and so copied, are its own.
        text = _read(process.pid, "smaps")
        pss, private, _, _ = _totals(text)
        in_segments, alone, written, _ = _totals(b"".join(_SEGMENT.findall(text)))
        shared = in_segments - written
        return ExactMemory(private - alone + written, pss - shared, shared)
    elif sys.platform == "darwin":
        private = quick(process)[0]
        return ExactMemory(private, private, 0)
    else:
        try:
            private = process.memory_full_info().uss
        except OSError as error:
            _drop_traceback(error)
            raise
        return ExactMemory(private, private, 0)


def descriptors(process: psutil.Process) -> tuple[int, int | None]:
    """Return how many descriptors a process has open, and how many it may have."""
    if sys.platform == "win32":
        return process.num_handles(), None
    elif sys.platform == "linux":
        with contextlib.suppress(psutil.AccessDenied):
            return process.num_fds(), process.rlimit(psutil.RLIMIT_NOFILE)[0]
        return 0, None
    else:
        # macOS does not tell another process's limit; workers inherit this one.
        return process.num_fds(), resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def dev_shm() -> tuple[int, int] | None:
    """Return the used and total bytes of /dev/shm, where there is one."""
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            disk = psutil.disk_usage("/dev/shm")
            return disk.used, disk.total
    return None
