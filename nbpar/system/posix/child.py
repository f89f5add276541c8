"""This module holds a child's first steps, whether it was forked from the template or spawned."""

import contextlib
import ctypes
import os
import signal
import sys
import threading
import time
from typing import NoReturn

from nbpar.system.handle import Handle
from nbpar.system.launch import PAGE_SIZE, resolve
from .channel import Channel
from .memory import map_segment

assert sys.platform != "win32"

#: A child is given its channel, its shared page, and its standard output and error.
FDS_PER_CHILD = 4

PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36


def prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def die_with(parent: int) -> None:
    """Have this process killed when ``parent`` dies. Linux's signal needs it to have one thread."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
    if sys.platform != "linux":  # macOS has no such signal.
        threading.Thread(target=_poll, args=(parent,), name="nbpar-parent", daemon=True).start()


def _poll(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os.killpg(os.getpid(), signal.SIGKILL)  # A child leads its own group.


def main(entry: str, supervisor: int, channel_fd: int, page_fd: int) -> NoReturn:
    die_with(supervisor)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # It may have inherited "ignore".
    # When memory runs out, Linux should pick a worker and not the kernel. A container that
    # kills all its processes together ignores this, so the guard keeps a wider margin there.
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")
    channel = Channel(Handle(channel_fd))
    os.register_at_fork(after_in_child=channel.close)
    resolve(entry)(channel, map_segment(Handle(page_fd), PAGE_SIZE, "shared"))
    os._exit(0)
