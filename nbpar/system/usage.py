"""This module reads a process's memory and descriptors, as exactly as each system can tell."""

import contextlib
import sys
from typing import Any

import psutil

from . import macos, smaps
from .smaps import ExactMemory

if sys.platform == "win32":
    from .windows import memory, processes
else:
    import os
    import resource

if sys.platform == "linux":
    #: gVisor imitates Linux in some containers, and gives this fixed date as its version.
    IS_GVISOR = "Sun Jan 10 15:06:54 PST 2016" in os.uname().version
else:
    IS_GVISOR = False

if IS_GVISOR:
    METHOD = "Private memory is what no file or segment backs. Totals add the shared segments once."
elif sys.platform == "linux":
    METHOD = "Private memory (USS) belongs to one process alone. The total (PSS) counts shared data once."
elif sys.platform == "darwin":
    METHOD = "Private memory is macOS's physical footprint. Totals add the shared segments once."
else:
    METHOD = "Private memory is the private working set. Totals add the shared segments once."
DESCRIPTORS = "Handles" if sys.platform == "win32" else "Descriptors"


def quick(process: psutil.Process) -> tuple[int, int]:
    """Return the memory that no file or segment backs, and all resident memory. This is fast."""
    info: Any = process.memory_info()
    if sys.platform == "win32":
        # `vms` is the commit charge, which includes the whole of each copy-on-write view.
        return memory.private_working_set(process.pid) or min(info.rss, info.vms), info.rss
    if sys.platform == "darwin":
        private = macos.footprint(process.pid) or info.rss
        return private, max(private, info.rss)  # Compressed pages are not resident.
    if IS_GVISOR:  # Its quick figures call every page private.
        return smaps.anonymous(_read_smaps(process.pid)), info.rss
    return info.rss - getattr(info, "shared", 0), info.rss


def counts_shared_data_as_private() -> bool:
    """Return whether this is a Windows that is too old to tell a private working set."""
    if sys.platform == "win32":
        return not memory.private_working_set(psutil.Process().pid)
    else:
        return False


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


def _read_smaps(pid: int) -> bytes:
    with open(f"/proc/{pid}/smaps", "rb") as file:
        return file.read()


def exact(process: psutil.Process) -> ExactMemory:
    """Read a process's memory from its page tables, which is slow when much is mapped.

    Only Linux tells how many processes share a page. Elsewhere, the quick figure is all there is.
    """
    if sys.platform == "linux" and not IS_GVISOR:
        return smaps.add_up(_read_smaps(process.pid))
    private = quick(process)[0]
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
