"""This module adds up a process's memory from the text of Linux's /proc/PID/smaps.

Linux calls a page private while only one process has touched it, even if it belongs to a segment
or a data file. Of those mappings, only the pages that the process wrote to, and so copied, are its
own. The other pages of a segment are shared, and those of a file can be dropped and read again.
"""

import re
from typing import NamedTuple

_PATH = re.compile(rb"\n[\da-f]+-\S+ \S+ \S+ \S+ \d+ *(.*)")
_ANONYMOUS = re.compile(rb"\nAnonymous: +(\d+)")
_COLUMNS = [
    re.compile(rb"\n%b: +(\d+)" % name) for name in (b"Pss", b"Private_Clean", b"Private_Dirty")
]
_SEGMENTS = b"/memfd:", b"/dev/shm/"
#: These paths are libraries, devices, or shared memory that has no file.
_NOT_DATA = re.compile(rb"^/dev/|^/SYSV|\.so[.\d]*$")


class ExactMemory(NamedTuple):
    """This is a process's memory in bytes, from a slow and exact reading."""

    private: int
    #: These are its proportional shares (PSS) of the memory outside segments, and inside them.
    share: int
    segment_share: int


def add_up(text: bytes) -> ExactMemory:
    """Return the memory of all the mappings, without the pages that data files back."""
    columns = [map(int, column.findall(text)) for column in (*_COLUMNS, _ANONYMOUS)]
    mappings = zip(_PATH.findall(b"\n" + text), *columns, strict=False)
    private = share = segment_share = 0
    for path, pss, clean, dirty, written in mappings:
        is_segment = path.startswith(_SEGMENTS)
        if is_segment or (path.startswith(b"/") and not _NOT_DATA.search(path)):
            private += min(written, clean + dirty)
            share += min(written, pss)
            segment_share += max(0, pss - written) if is_segment else 0
        else:
            private += clean + dirty
            share += pss
    return ExactMemory(private << 10, share << 10, segment_share << 10)


def anonymous(text: bytes) -> int:
    """Return the resident bytes that no file or segment backs."""
    return sum(map(int, _ANONYMOUS.findall(text))) << 10
