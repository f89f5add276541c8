"""Ending whole trees of processes."""

from __future__ import annotations

import contextlib
from collections.abc import Collection


def children_of(pid: int) -> list[int]:
    import psutil

    return [child.pid for child in psutil.Process(pid).children()]


def kill_trees(roots: Collection[int]) -> None:
    """Kill processes and all their descendants.

    All are frozen first: a tree that is killed while it grows leaves its newest members behind.
    """
    if not roots:
        return
    import psutil

    frozen: dict[int, psutil.Process] = {}
    found = set(roots)
    while found:
        for pid in found:
            with contextlib.suppress(psutil.Error):
                frozen[pid] = psutil.Process(pid)
                frozen[pid].suspend()
        found = {pid for pid, parent in parents().items() if parent in frozen} - frozen.keys()
    for process in frozen.values():
        with contextlib.suppress(psutil.Error):
            process.kill()


def parents() -> dict[int, int]:
    """Every process's parent."""
    import psutil

    # One pass over the system's table; the public `children` would repeat it for each root.
    table: dict[int, int] = vars(psutil)["_ppid_map"]()
    return table
