"""Runs on a Dask cluster. Importing this does not import Dask.

notebook  pool.Cluster ─ hosts.Connection ─ link.Link
             │ one of Dask's comms for each host, through the scheduler
Dask worker  gate ─ link.Link
             └ agent, with the usual pool and monitor
               └ supervisor, template and workers
"""

from __future__ import annotations

import atexit
import importlib.util
import os
import threading
import time
from typing import TYPE_CHECKING

from nbpar.errors import NbparError
from nbpar.runtime.common.options import LOCAL, Options
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.pool.local import POOL

if TYPE_CHECKING:
    from .backend import Cluster


connected: list[Cluster] = []
_connecting = threading.RLock()


def placed(options: Options) -> tuple[Options, Backend]:
    """Return the backend that ``on`` names, and the options with its default worker count."""
    if options.on is None or options.on == LOCAL or options.workers == 0:
        return options, POOL
    if importlib.util.find_spec("distributed") is None:
        raise NbparError(
            'Running on a cluster needs Dask. Install it with: pip install "nbpar[dask]"'
        )
    from .backend import Cluster

    with _connecting:
        cluster = next((c for c in list(connected) if c.on == options.on and c.usable), None)
        if cluster is None:
            connected.append(cluster := Cluster(options.on, connected))
        cluster.used_at = time.monotonic()
    return options.with_(workers=options.workers or cluster.slots()), cluster


def status() -> list[str]:
    return [cluster.status() for cluster in list(connected)]


def worker_count() -> int:
    return sum(cluster.worker_count() for cluster in list(connected))


@atexit.register
def shutdown() -> None:
    for cluster in list(connected):
        cluster.close()


def _after_fork() -> None:
    while connected:
        connected.pop().disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
