"""This module defines what the supervisor knows of one child."""

import contextlib
import os
import socket
import struct
import sys
import time
from dataclasses import dataclass, field

import psutil

from nbpar.system.ending import GRACE_SECONDS, WAITING_AT
from nbpar.system.handle import Handle
from nbpar.system.tree import Tree

assert sys.platform != "win32"

#: A child's page, and the template's, starts with its pid, whether it has ended, and its exit code.
STATUS = struct.Struct("iii")


@dataclass
class ChildRecord:
    """This is a requested child that is not yet reaped. Its pid is None until it has started."""

    handles: list[Handle]
    pid: int | None = None
    kill_requested: bool = False
    #: Once it has been asked to exit: when it will be killed, and its descendants at that moment.
    deadline: float | None = None
    descendants: list[psutil.Process] = field(default_factory=list)

    def started(self, pid: int) -> None:
        self.pid = pid
        del self.handles[2:]
        os.pwrite(self.handles[1].value, STATUS.pack(pid, 0, 0), 0)

    def signal_group(self, number: int) -> None:
        if self.pid:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    def is_waiting(self) -> bool:
        """Return whether the child would exit by itself if its channel were closed."""
        return not self.kill_requested and any(os.pread(self.handles[1].value, 1, WAITING_AT))

    def ask_to_exit(self, tree: Tree) -> None:
        if self.pid and self.deadline is None:
            self.deadline = time.monotonic() + GRACE_SECONDS
            for pid in tree.below([self.pid])[1:]:
                with contextlib.suppress(psutil.Error):
                    self.descendants.append(psutil.Process(pid))
            self._shut_channel()

    def is_overdue(self) -> bool:
        """Return whether it was asked to exit, and is late or has taken up a message instead."""
        if self.deadline is None or self.kill_requested:
            return False
        return time.monotonic() > self.deadline or not self.is_waiting()

    def descendants_left(self) -> list[int]:
        return [process.pid for process in self.descendants if process.is_running()]

    def ended(self, code: int) -> None:
        os.pwrite(self.handles[1].value, STATUS.pack(self.pid or 0, 1, code), 0)
        self._shut_channel()
        self.handles[0].close()

    def _shut_channel(self) -> None:
        # A shutdown reaches both sides, even if some other process holds a copy of the socket.
        end = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM, 0, self.handles[0].value)
        with contextlib.suppress(OSError):
            end.shutdown(socket.SHUT_RDWR)
        end.detach()
