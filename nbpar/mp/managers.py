"""A manager whose proxies speak in letters, over a socket that only the user can reach."""

from __future__ import annotations

import enum
import os
import tempfile
from multiprocessing import connection, managers
from typing import Any

from nbpar import system
from nbpar.system import named_resources

from .connections import adopt
from .locks import own


class Serializer(enum.Enum):
    """Not a string: unpickling a proxy then imports this module, which registers it."""

    LETTERS = "letters"


class _Listener(connection.Listener):
    def accept(self) -> Any:
        return adopt(super().accept())


def _client(address: Any, family: str | None = None, authkey: bytes | None = None) -> Any:
    return adopt(connection.Client(address, family, authkey))


vars(managers)["listener_client"][Serializer.LETTERS] = _Listener, _client


def start(context: Any) -> managers.SyncManager:
    from nbpar.runtime.pool.local import POOL  # A worker that only has a proxy never loads it.

    address = None
    serializer: Any = Serializer.LETTERS
    if system.NAMES_OUTLIVE_PROCESSES:
        address = os.path.join(
            tempfile.mkdtemp(prefix=named_resources.prefix(POOL.supervisor_pid())), "socket"
        )
    manager = managers.SyncManager(address, None, serializer, context)
    manager.start()
    if address:
        own(vars(manager)["_process"], ("folder", os.path.dirname(address)))
    return manager
