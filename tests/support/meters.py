"""What a process holds open, while its other threads may be opening and closing descriptors.

A kernel gets these by running `SOURCE` as a cell.
"""

import contextlib
import inspect
import os
import time

import psutil


def segment_descriptors(pid="self", named="memfd:nbpar"):
    """The status of each descriptor whose target has ``named`` in it."""
    found = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = f"/proc/{pid}/fd/{fd}"
            status = os.stat(path)
            if named in os.readlink(path) and os.stat(path).st_ino == status.st_ino:
                found.append(status)
    return found


def lasting_descriptors():
    """How many this process has, less those that are open only for a moment, as the monitor's are."""
    return min(time.sleep(0.002) or psutil.Process().num_fds() for _ in range(25))


def sockets_of(processes, kind):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            ask = getattr(process, "net_connections", None) or process.connections  # psutil 5
            found += ask(kind)
    return found


SOURCE = "import contextlib, os, time, psutil\n" + "".join(
    map(inspect.getsource, (segment_descriptors, lasting_descriptors))
)
