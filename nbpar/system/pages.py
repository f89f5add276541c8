"""This module asks the OS about the pages that this process has mapped."""

import contextlib
import mmap
import os
import sys

# Trying `open` is no test: under Wine, /proc/self exists and describes another process.
_HAS_PROC = sys.platform == "linux"
# The top byte of a pagemap entry has the flags present 0x80, swapped 0x40 and file-backed 0x20.
_IS_PRIVATE_COPY = bytes(1 if flags & 0xC0 and not flags & 0x20 else 0 for flags in range(256))


def written_pages(address: int, size: int) -> bytes | None:
    """Return a byte for each page of a copy-on-write mapping: 1 if written. None means unknown."""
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


def _mapping_at(address: int) -> list[bytes] | None:
    """Return the fields of the system's line for the mapping at an address. None means unknown."""
    if not _HAS_PROC:
        return None
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as maps:
        for line in maps:
            start, _, rest = line.partition(b"-")
            if int(start, 16) <= address < int(rest.partition(b" ")[0], 16):
                return line.rstrip(b"\n").split(None, 5)
    return None


def maps_file(address: int, path: str) -> bool:
    """Return whether ``path`` still names the file that is mapped at ``address``."""
    if not os.path.isfile(path):
        return False
    fields = _mapping_at(address)
    return fields is None or os.fsdecode(fields[-1]) == os.path.realpath(path)


def is_known_to_be_shared(address: int) -> bool:
    """Return whether writes at an address reach the file that is mapped there. Only Linux tells."""
    fields = _mapping_at(address)
    return fields is not None and fields[1].endswith(b"s")
