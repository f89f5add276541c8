"""This manager's proxies send standalone messages, over a socket that only the user can reach."""

import enum
import os
import tempfile
from collections.abc import Callable
from multiprocessing import connection, managers, reduction
from typing import Any

from nbpar import system
from .connections import Connection, adopt
from .locks import name_prefix, remove_with


class Serializer(enum.Enum):
    """This is a serializer's name. It is an enum so that unpickling a proxy imports this module."""

    STANDALONE = "standalone"


#: nbpar's clients send this first. It cannot be mistaken for a pickle or a standalone message.
_GREETING = b"\1"


class _ServerEnd(Connection):
    """This answers in standard pickles unless its client has said that it is nbpar's."""

    _greeted = False

    def send(self, obj: object) -> None:
        if self._greeted:
            super().send(obj)
        else:
            self.send_bytes(reduction.ForkingPickler.dumps(obj))

    def recv_bytes(self, maxlength: int | None = None) -> bytes:
        while (data := super().recv_bytes(maxlength)) == _GREETING:
            self._greeted = True
        return bytes(data)


class _Listener(connection.Listener):
    def accept(self) -> Any:
        end = adopt(super().accept())
        end.__class__ = _ServerEnd
        return end


def _client(address: Any, family: str | None = None, authkey: bytes | None = None) -> Any:
    end = adopt(connection.Client(address, family, authkey))
    end.send_bytes(_GREETING)
    return end


vars(managers)["listener_client"][Serializer.STANDALONE] = _Listener, _client


def start(manager: Any, start_server: Callable[[], None]) -> None:
    """Start a manager. One that has no address or serializer of its own gets nbpar's."""
    if manager._address is not None or manager._serializer != "pickle":
        start_server()
        return
    manager._serializer = Serializer.STANDALONE
    manager._Listener, manager._Client = _Listener, _client
    if not system.NAMES_OUTLIVE_PROCESSES:
        start_server()
        return
    folder = tempfile.mkdtemp(prefix=name_prefix())
    manager._address = os.path.join(folder, "socket")
    try:
        start_server()
    finally:
        remove_with(getattr(manager, "_process", manager), ("folder", folder))


def start_new(context: Any) -> managers.SyncManager:
    manager = managers.SyncManager(ctx=context)
    start(manager, manager.start)
    return manager
