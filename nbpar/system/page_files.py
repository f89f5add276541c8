"""This module works out how far Windows's commit limit can rise.

Windows refuses an allocation unless memory or a page file could hold it. What it has promised so
far is the commit charge. It enlarges the page files as the charge nears the limit, so the present
limit alone would refuse work that fits.
"""

import contextlib
import os
from collections.abc import Iterable

import psutil


def room_to_grow(settings: Iterable[str], memory: int, present: int) -> int:
    """Return the bytes that the page files can add to their ``present`` size.

    Each setting is a line of the registry's PagingFiles: a path, and perhaps the least and the
    greatest size in MiB. Without sizes Windows chooses them, and "?" stands for its own drive.
    """
    largest = free = 0
    for setting in filter(None, settings):
        drive = os.environ.get("SYSTEMDRIVE", "C:") if setting[0] == "?" else setting[:2]
        with contextlib.suppress(OSError):  # The drive may have been removed.
            disk, last = psutil.disk_usage(drive + "\\"), setting.split()[-1]
            chosen = int(last) << 20 if last.isdecimal() else 0
            largest += chosen or min(max(3 * memory, 4 << 30), disk.total // 8)
            free += disk.free
    return max(0, min(largest - present, free))
