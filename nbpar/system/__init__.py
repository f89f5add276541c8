"""This package holds all that differs between Linux, macOS and Windows.

`posix/` and `windows/` implement one interface, the names imported below, so their modules and
classes share names; the POSIX half documents it. A new platform rule that needs different code goes
in both halves. A small branch goes in the module of this folder that has its subject, and a
constant goes in this file.
"""

import sys

from .capacity import Memory, granted_cpus, memory
from .handle import Handle
from .launch import PAGE_RESERVED, PAGE_SIZE, after_fork, before_fork

if sys.platform == "win32":
    from .windows.channel import Channel, Output, wait, waiter
    from .windows.interrupts import interrupt
    from .windows.launcher import Child, Launcher, describe_exit
    from .windows.memory import copy_handle, create_segment, map_segment, write_segment
    from .windows.pipes import Sentinel, WakeupPipe, attach_handles, collect_handles, widen_pipe
else:
    from .posix.channel import Channel, Output, wait, waiter
    from .posix.launcher import Child, Launcher, describe_exit, interrupt
    from .posix.memory import copy_handle, create_segment, map_segment, write_segment
    from .posix.pipes import Sentinel, WakeupPipe, attach_handles, collect_handles, widen_pipe

#: Only Linux forks workers from a template. macOS's system libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"
#: Windows copies a handle into one given process, and a queue's reader is not known in advance.
PIPES_CARRY_HANDLES = sys.platform != "win32"
#: On POSIX, semaphores and a manager's socket have names, which someone must remove.
NAMES_OUTLIVE_PROCESSES = sys.platform != "win32"
#: On Windows, ipykernel kills all of its descendants as it shuts down, before Python's exit handlers.
KERNEL_KILLS_WORKERS = sys.platform == "win32"
LOOPBACK = {"linux": "lo", "win32": ""}.get(sys.platform, "lo0")

__all__ = [
    "CAN_FORK",
    "KERNEL_KILLS_WORKERS",
    "LOOPBACK",
    "NAMES_OUTLIVE_PROCESSES",
    "PAGE_RESERVED",
    "PAGE_SIZE",
    "PIPES_CARRY_HANDLES",
    "Channel",
    "Child",
    "Handle",
    "Launcher",
    "Memory",
    "Output",
    "Sentinel",
    "WakeupPipe",
    "after_fork",
    "attach_handles",
    "before_fork",
    "collect_handles",
    "copy_handle",
    "create_segment",
    "describe_exit",
    "granted_cpus",
    "interrupt",
    "map_segment",
    "memory",
    "wait",
    "waiter",
    "widen_pipe",
    "write_segment",
]
