"""This module chooses a TCP port in one process, for another process to listen on.

On Linux, the first process keeps the port bound without listening, so that no other program is
given it. Elsewhere such a socket could get the listener's connections, so the port is released.
Another program could then take it, and `listen` would fail.
"""

import contextlib
import socket
import sys
import time

_CAN_HOLD = sys.platform == "linux"


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def reserve(address: str, cleanup: contextlib.ExitStack) -> int:
    """Return a free port, and hold it until ``cleanup`` unwinds where that is possible."""
    holder = cleanup.enter_context(socket.socket(_family(address)))
    if sys.platform == "linux":
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    holder.bind((address, 0))
    port: int = holder.getsockname()[1]
    if not _CAN_HOLD:
        holder.close()
    return port


def listen(address: str, port: int) -> socket.socket:
    """Return a socket that listens on a reserved port."""
    family = _family(address)
    return socket.create_server((address, port), family=family, backlog=1024, reuse_port=_CAN_HOLD)


def wait_for_listener(address: str, port: int, seconds: float) -> None:
    """Return as soon as the port accepts a connection, or else after this many seconds."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), socket.create_connection((address, port), timeout=0.2):
            return
        time.sleep(0.005)
