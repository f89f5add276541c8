"""These functions measure what a process holds open, while its other threads open and close more.

A kernel gets them by running `SOURCE` as a cell.
"""

import contextlib
import inspect
import os
import time

import psutil


def descriptor_targets(pid="self"):
    """Return what each of the process's descriptors refers to, by its path in /proc."""
    targets = {}
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            path = f"/proc/{pid}/fd/{fd}"
            targets[path] = os.readlink(path)
    return targets


def segment_descriptors(pid="self", named="memfd:nbpar"):
    """Return the status of each descriptor whose target has ``named`` in it."""
    found = []
    for path in descriptor_targets(pid):
        with contextlib.suppress(FileNotFoundError):
            # The number may be reused at any moment, so the target is read between two `stat`s.
            status = os.stat(path)
            if named in os.readlink(path) and os.stat(path).st_ino == status.st_ino:
                found.append(status)
    return found


def lasting_descriptors():
    """Count this process's descriptors, less those that are open only briefly, as the monitor's are."""
    return min(time.sleep(0.002) or psutil.Process().num_fds() for _ in range(25))


def sockets_of(processes, kind):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            ask = getattr(process, "net_connections", None) or process.connections  # psutil 5
            found += ask(kind)
    return found


SOURCE = "import contextlib, os, time, psutil\n" + "".join(
    map(inspect.getsource, (descriptor_targets, segment_descriptors, lasting_descriptors))
)
