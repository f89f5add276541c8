"""All that differs between Linux, macOS and Windows."""

import sys

from .cpus import granted_cpus
from .handle import Handle
from .headroom import Memory, memory
from .launch import PAGE_RESERVED, PAGE_SIZE, leave_folder

if sys.platform == "win32":
    from .windows.channel import Channel, Output, wait
    from .windows.launcher import Child, Launcher, describe_exit
    from .windows.memory import create_segment, map_segment, write_segment
    from .windows.pipes import (
        LOOPBACK,
        NAMES_OUTLIVE_PROCESSES,
        PIPES_CARRY_HANDLES,
        Sentinel,
        WakeupPipe,
        attach,
        collect,
        copy_handle,
    )
else:
    from .posix.channel import Channel, Output, wait
    from .posix.launcher import Child, Launcher, describe_exit
    from .posix.memory import create_segment, map_segment, write_segment
    from .posix.pipes import (
        LOOPBACK,
        NAMES_OUTLIVE_PROCESSES,
        PIPES_CARRY_HANDLES,
        Sentinel,
        WakeupPipe,
        attach,
        collect,
        copy_handle,
    )

#: Whether workers may be forked from a clean template. macOS's system libraries do not survive it.
CAN_FORK = sys.platform == "linux"

__all__ = [
    "CAN_FORK",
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
    "attach",
    "collect",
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
