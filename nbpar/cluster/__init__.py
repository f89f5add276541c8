"""This package runs workers on a Dask cluster. Importing it does not import Dask.

    kernel       kernel/       Cluster ─ HostConnection ─ Link
                                  │ one of Dask's comms for each host, through the scheduler
    Dask worker  dask_worker   Link ─ the agent's channel
                                  │
    agent        host/         the usual pool and monitor ─ a WorkerRelay for each worker
                                  └ supervisor, template and workers

`host_protocol`, `host_environment` and `link` are each used on both sides.
"""

from __future__ import annotations

import atexit
import importlib.util
import threading
import time
from typing import TYPE_CHECKING

from nbpar import system
from nbpar.errors import NbparError
from nbpar.runtime.common.options import LOCAL, Options
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.pool.local import POOL

if TYPE_CHECKING:
    from .kernel.backend import Cluster

#: These are the open clusters. Each one removes itself when it closes.
connected: list[Cluster] = []
_connecting = threading.RLock()


def choose_backend(options: Options) -> tuple[Options, Backend]:
    """Return the options with their default worker count, and the backend that ``on`` names."""
    if options.on is None or options.on == LOCAL or options.workers == 0:
        return options, POOL
    if importlib.util.find_spec("distributed") is None:
        text = 'Running on a cluster needs Dask. Install it with: pip install "nbpar[dask]"'
        raise NbparError(text)
    from .kernel.backend import Cluster

    with _connecting:
        cluster = next((c for c in list(connected) if c.on == options.on and c.usable), None)
        if cluster is None:
            connected.append(cluster := Cluster(options.on, connected))
        cluster.used_at = time.monotonic()
    return options.with_(workers=options.workers or cluster.placer.wait_for_slots(1)), cluster


@atexit.register
def shutdown() -> None:
    for cluster in list(connected):
        cluster.close()


def _after_fork() -> None:
    while connected:
        for host in connected.pop().live_hosts():
            host.drop_socket()


system.after_fork(_after_fork)
