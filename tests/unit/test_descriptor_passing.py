"""These tests send descriptors over a channel, which is hard only on macOS or its imitation."""

import contextlib
import os
import socket
import threading

from support import marks
from support.kernel import wait_until

from nbpar import system

pytestmark = marks.posix


def link():
    ours, theirs = system.Channel.pair()
    return ours, system.Channel(theirs)


def test_a_socket_that_its_sender_has_closed_still_receives_and_then_ends():
    ours, theirs = link()
    near, far = socket.socketpair()
    ours.send(b"", [system.Handle(far.detach())])
    [handle] = theirs.receive()[1]
    with near:
        near.settimeout(10)
        near.sendall(b"hello")
        assert os.read(handle.value, 5) == b"hello"
        handle.close()
        assert near.recv(1) == b""  # The sender has kept no copy.
    ours.close()
    theirs.close()


def test_a_socket_that_is_never_received_is_let_go():
    ours, theirs = link()
    near, far = socket.socketpair()
    ours.send(b"", [system.Handle(far.detach())])
    theirs.close()
    ours.close()
    with near:
        near.settimeout(10)
        assert near.recv(1) == b""


def test_descriptors_wait_for_room_in_a_full_socket():
    ours, theirs = link()
    segment, sent = system.create_segment(1), []

    def send():
        with contextlib.closing(ours):
            for size in range(0, 9000, 300):
                ours.send(bytes(size), [segment])
                sent.append(size)

    sender = threading.Thread(target=send)
    sender.start()
    wait_until(lambda: sent)
    sender.join(0.05)  # It has filled the socket, or finished.
    got = [theirs.receive() for _ in range(30)]
    sender.join()
    assert [(len(data), len(handles)) for data, handles in got] == [(n * 300, 1) for n in range(30)]
    theirs.close()
