"""These tests check the port on which the ranks of a DDP run meet."""

import contextlib
import socket

import pytest
from support import marks

from nbpar import NbparError
from nbpar.ddp import group
from nbpar.runtime.common.hooks import Rendezvous
from nbpar.system import ports

LOOPBACK = "127.0.0.1"


def test_a_reserved_port_gives_every_connection_to_its_listener():
    with contextlib.ExitStack() as cleanup:
        port = ports.reserve(LOOPBACK, cleanup)
        listener = cleanup.enter_context(ports.listen(LOOPBACK, port))
        listener.settimeout(20)
        for _ in range(8):
            client = cleanup.enter_context(socket.create_connection((LOOPBACK, port), 20))
            accepted, address = listener.accept()
            accepted.close()
            assert address == client.getsockname()


@marks.linux
def test_a_reserved_port_is_held_until_the_run_ends():
    with contextlib.ExitStack() as cleanup:
        port = ports.reserve(LOOPBACK, cleanup)
        with pytest.raises(OSError, match="in use"):
            socket.create_server((LOOPBACK, port))
    socket.create_server((LOOPBACK, port)).close()


def test_a_port_that_another_program_has_taken_is_explained():
    with socket.create_server((LOOPBACK, 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(NbparError, match=rf"(?s)cannot listen on port {port}.*Run this again"):
            group._open_store(None, Rendezvous(port, [LOOPBACK], [0]), rank=0)
