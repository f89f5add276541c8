"""All that differs between Linux, macOS and Windows."""

import sys

from .cpus import granted_cpus
from .headroom import Memory, memory
from .launch import PAGE_RESERVED, PAGE_SIZE

if sys.platform == "win32":
    from .windows.channel import Channel, Output, wait
    from .windows.launcher import Child, Launcher, describe_exit
    from .windows.memory import Handle, create_segment, map_segment, write_segment
else:
    from .posix.channel import Channel, Output, wait
    from .posix.launcher import Child, Launcher, describe_exit
    from .posix.memory import Handle, create_segment, map_segment, write_segment

#: Whether workers may be forked from a clean template. macOS's system libraries do not survive it.
CAN_FORK = sys.platform == "linux"

__all__ = [
    "CAN_FORK",
    "PAGE_RESERVED",
    "PAGE_SIZE",
    "Channel",
    "Child",
    "Handle",
    "Launcher",
    "Memory",
    "Output",
    "create_segment",
    "describe_exit",
    "granted_cpus",
    "map_segment",
    "memory",
    "wait",
    "write_segment",
]
