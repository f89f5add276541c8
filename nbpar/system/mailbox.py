"""A mailbox holds messages between two processes, so that their pipe need only carry a position.

It is a sparse file in memory, and only Linux has one. Each message gets pages of its own, so
writers and readers need no lock, and a reader frees a message's pages when it takes the message.
"""

import contextlib
import mmap
import os
import sys

from .handle import Handle

#: A mailbox that holds this many bytes takes no more, so that a slow reader still slows its writer.
_CAPACITY = 32 << 20

if sys.platform == "linux":
    from .posix.memory import create_segment

    def create() -> Handle | None:
        """Return a new mailbox, or None on a system that has none."""
        return create_segment(0)

    def deposit(mailbox: Handle, data: bytes | memoryview) -> int | None:
        """Store a message and return its position, or return None if there is no room."""
        with contextlib.suppress(OSError):
            if os.fstat(mailbox.value).st_blocks * 512 < _CAPACITY:
                room = len(data) + -len(data) % mmap.PAGESIZE
                # All the processes share the file's offset, and Linux moves it in one step.
                position = os.lseek(mailbox.value, room, os.SEEK_CUR) - room
                if os.pwrite(mailbox.value, data, position) == len(data):
                    return position
        return None

    def take(mailbox: Handle, position: int, size: int) -> bytes:
        """Return the message at a position, and free its memory."""
        data = os.pread(mailbox.value, size, position)
        with contextlib.suppress(OSError), mmap.mmap(mailbox.value, size, offset=position) as pages:
            pages.madvise(mmap.MADV_REMOVE)
        return data

else:

    def create() -> Handle | None:
        return None

    def deposit(mailbox: Handle, data: bytes | memoryview) -> int | None:
        return None

    def take(mailbox: Handle, position: int, size: int) -> bytes:
        raise NotImplementedError
