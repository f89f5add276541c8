"""This manager's proxies send standalone messages, over a socket that only the user can reach."""

import enum
import os
import tempfile
from multiprocessing import connection, managers
from typing import Any

from nbpar import system
from .connections import adopt
from .locks import name_prefix, remove_with


class Serializer(enum.Enum):
    """This is a serializer's name. It is an enum so that unpickling a proxy imports this module."""

    STANDALONE = "standalone"


class _Listener(connection.Listener):
    def accept(self) -> Any:
        return adopt(super().accept())


def _client(address: Any, family: str | None = None, authkey: bytes | None = None) -> Any:
    return adopt(connection.Client(address, family, authkey))


vars(managers)["listener_client"][Serializer.STANDALONE] = _Listener, _client


def start(context: Any) -> managers.SyncManager:
    address = None
    serializer: Any = Serializer.STANDALONE
    if system.NAMES_OUTLIVE_PROCESSES:
        address = os.path.join(tempfile.mkdtemp(prefix=name_prefix()), "socket")
    manager = managers.SyncManager(address, None, serializer, context)
    manager.start()
    if address:
        remove_with(vars(manager)["_process"], ("folder", os.path.dirname(address)))
    return manager
