"""What the OS can tell about this process's mapped pages. ``None`` means that it cannot."""

from __future__ import annotations

import mmap
import os
import sys

# Not left to `open` failing: under Wine, /proc/self exists and describes another process.
_HAS_PROC = sys.platform == "linux"
# In a /proc/self/pagemap entry's top byte: present 0x80, swapped 0x40, file-backed 0x20.
_IS_PRIVATE_COPY = bytes(1 if flags & 0xC0 and not flags & 0x20 else 0 for flags in range(256))


def written_pages(address: int, size: int) -> bytes | None:
    """A byte for each page of a copy-on-write mapping: 1 where this process wrote to it."""
    if not _HAS_PROC:
        return None
    first, pages = address // mmap.PAGESIZE, -(-size // mmap.PAGESIZE)
    try:
        with open("/proc/self/pagemap", "rb") as pagemap:
            pagemap.seek(first * 8)
            entries = pagemap.read(pages * 8)
    except OSError:
        return None
    if len(entries) != pages * 8:
        return None
    return entries[7 if sys.byteorder == "little" else 0 :: 8].translate(_IS_PRIVATE_COPY)


def maps_file(address: int, path: str) -> bool:
    """Whether ``path`` still names the file that is mapped at ``address``."""
    if not os.path.isfile(path):
        return False
    if not _HAS_PROC:
        return True
    try:
        with open("/proc/self/maps", "rb") as maps:
            for line in maps:
                start, _, rest = line.partition(b"-")
                if int(start, 16) <= address < int(rest.partition(b" ")[0], 16):
                    mapped = os.fsdecode(line.rstrip(b"\n").split(None, 5)[-1])
                    return mapped == os.path.realpath(path)
    except OSError:
        pass
    return True
