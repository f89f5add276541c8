"""This module passes descriptors over a Unix socket.

macOS stops a socket from ever receiving again if its only descriptor is in transit while any other
Unix socket on the machine closes (`unp_gc` in xnu's uipc_usrreq.c). So there the sender keeps a
copy of each socket until it has arrived. It sends a *receipt* along to learn when: the writing end
of a pipe, which closes on arrival, or when the message is thrown away.
"""

import array
import errno
import os
import select
import socket
import stat
import sys
import threading
from collections.abc import Sequence
from typing import Any

from nbpar.system.handle import Handle

assert sys.platform != "win32"

_BATCH = 128  # Linux passes at most 253 descriptors in one sendmsg.
_CLOEXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_PLAIN, _WITH_RECEIPT = b".", b"+"


def send_handles(end: socket.socket, handles: Sequence[Handle]) -> None:
    for at in range(0, len(handles), _BATCH):
        fds = [handle.value for handle in handles[at : at + _BATCH]]
        if sys.platform != "linux" and (receipt := _keep_sockets(fds)):
            try:
                _send(end, _WITH_RECEIPT, [*fds, receipt.value])
            finally:
                receipt.close()
        else:
            _send(end, _PLAIN, fds)


def _send(end: socket.socket, mark: bytes, fds: list[int]) -> None:
    while True:
        try:
            socket.send_fds(end, [mark], fds)
            return
        except OSError as error:
            # This is how macOS says that the buffer is full, even on a socket that should block.
            if error.errno != errno.EMSGSIZE:
                raise
        room = select.poll()
        room.register(end, select.POLLOUT)
        room.poll()


def _keep_sockets(fds: list[int]) -> Handle | None:
    """Keep copies of any sockets among ``fds``, until the receipt that is returned has closed."""
    kept = [Handle(os.dup(fd)) for fd in fds if stat.S_ISSOCK(os.fstat(fd).st_mode)]
    if not kept:
        return None
    reader, receipt = map(Handle, os.pipe())

    def keep() -> None:
        os.read(reader.value, 1)
        for handle in (reader, *kept):
            handle.close()

    threading.Thread(target=keep, name="nbpar-receipt", daemon=True).start()
    return receipt


def _receive_batch(end: socket.socket) -> tuple[bytes, list[Handle]]:
    # An interrupt during the call is raised as it returns. By then this list has the descriptors.
    got: list[Any] = []
    try:
        got.extend(map(end.recvmsg, [1], [socket.CMSG_SPACE(4 * _BATCH + 4)], [_CLOEXEC]))
    finally:
        batch = [
            Handle(fd) for parts in got for *_, fds in parts[1] for fd in array.array("i", fds)
        ]
    return got[0][0], batch


def receive_handles(end: socket.socket, count: int) -> list[Handle]:
    handles: list[Handle] = []
    for _ in range(0, count, _BATCH):
        try:
            mark, batch = _receive_batch(end)
        except OSError as error:
            # With too few free descriptors, macOS raises this, and Linux leaves some out.
            if error.errno != errno.EMSGSIZE:
                raise
            break
        if not mark:
            raise EOFError
        if mark == _WITH_RECEIPT and batch:
            batch.pop().close()
        handles += batch
    if len(handles) < count:
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
    for handle in () if _CLOEXEC else handles:
        os.set_inheritable(handle.value, False)
    return handles
