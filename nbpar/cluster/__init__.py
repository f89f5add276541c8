"""Runs on a Dask cluster. Importing this does not import Dask."""

from __future__ import annotations

import os
from typing import Any

#: The clusters that are connected.
connected: list[Any] = []


def status() -> list[str]:
    return [cluster.status() for cluster in list(connected)]


def worker_count() -> int:
    return sum(cluster.worker_count() for cluster in list(connected))


def shutdown() -> None:
    for cluster in list(connected):
        cluster.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=connected.clear)
