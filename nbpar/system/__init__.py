"""This package holds all that differs between Linux, macOS and Windows.

`posix/` and `windows/` implement one interface, the names imported below, so their modules and
classes share names; the POSIX half documents it. A new platform rule that needs different code goes
in both halves. A small branch goes in the module of this folder that has its subject, and a
constant goes in this file.
"""

import sys

from .capacity import Memory, granted_cpus, memory
from .handle import Handle
from .launch import PAGE_RESERVED, PAGE_SIZE, after_fork, leave_folder

if sys.platform == "win32":
    from .windows.channel import Channel, Output, wait
    from .windows.launcher import Child, Launcher, describe_exit
    from .windows.memory import copy_handle, create_segment, map_segment, write_segment
    from .windows.pipes import Sentinel, WakeupPipe, attach_handles, collect_handles
else:
    from .posix.channel import Channel, Output, wait
    from .posix.launcher import Child, Launcher, describe_exit
    from .posix.memory import copy_handle, create_segment, map_segment, write_segment
    from .posix.pipes import Sentinel, WakeupPipe, attach_handles, collect_handles

#: Only Linux forks workers from a template. macOS's system libraries do not survive a fork.
CAN_FORK = sys.platform == "linux"
#: Windows copies a handle into one given process, and a queue's reader is not known in advance.
PIPES_CARRY_HANDLES = sys.platform != "win32"
#: Linux counts some 750 bytes of a socket's buffer for each message, however short it is.
SOCKETS_HOLD_FEW_MESSAGES = sys.platform == "linux"
#: On POSIX, semaphores and a manager's socket have names, which someone must remove.
NAMES_OUTLIVE_PROCESSES = sys.platform != "win32"
LOOPBACK = {"linux": "lo", "win32": ""}.get(sys.platform, "lo0")

__all__ = [
    "CAN_FORK",
    "LOOPBACK",
    "NAMES_OUTLIVE_PROCESSES",
    "PAGE_RESERVED",
    "PAGE_SIZE",
    "PIPES_CARRY_HANDLES",
    "SOCKETS_HOLD_FEW_MESSAGES",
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
    "collect_handles",
    "copy_handle",
    "create_segment",
    "describe_exit",
    "granted_cpus",
    "leave_folder",
    "map_segment",
    "memory",
    "wait",
    "write_segment",
]
