"""This module lists and kills whole trees of processes."""

import contextlib
import os
import sys
import time
from collections.abc import Collection, Iterable

import psutil

if sys.platform == "win32":
    from .windows import processes

_FORGET_AFTER = 5.0  # After this many seconds, a pid may have been reused.


class _Outsiders:
    """These processes are outside a tree. None can enter it, so none need be read again."""

    def __init__(self) -> None:
        self.root, self.since = 0, 0.0
        self.pids: frozenset[int] = frozenset()


_outsiders = _Outsiders()


def _parents(skip: Collection[int] = ()) -> dict[int, int]:
    """Map each process to its parent in one pass, where psutil's `children` makes one for each."""
    if sys.platform == "win32":
        return processes.parents()
    if sys.platform != "linux":
        return _with_orphans(vars(psutil)["_ppid_map"]())
    parents = {}
    for name in os.listdir("/proc"):
        if name.isdecimal() and int(name) not in skip:
            path = f"/proc/{name}/stat"
            with contextlib.suppress(OSError, IndexError), open(path, "rb", 0) as file:
                parents[int(name)] = int(file.read(1024).rpartition(b")")[2].split(None, 2)[1])
    return parents


def _with_orphans(parents: dict[int, int]) -> dict[int, int]:
    """Count each orphan as a child of its session's leader, because macOS has no subreaper."""
    if sys.platform != "win32":
        for pid in [pid for pid, parent in parents.items() if parent == 1]:
            with contextlib.suppress(OSError):
                if (leader := os.getsid(pid)) != pid and leader in parents:
                    parents[pid] = leader
    return parents


def _started(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).create_time()
    return -1


def _descend(roots: Iterable[int], parents: dict[int, int]) -> dict[int, list[int]]:
    """Map the roots and each of their descendants to its children, parents first."""
    table: dict[int, list[int]] = {}
    for pid, parent in parents.items():
        table.setdefault(parent, []).append(pid)
    children: dict[int, list[int]] = {}
    queue = list(roots)
    for pid in queue:
        if pid not in children:
            children[pid] = table.get(pid, [])
            if sys.platform == "win32":  # An orphan keeps its parent's pid, which may be reused.
                children[pid] = [c for c in children[pid] if _started(c) >= _started(pid) >= 0]
            queue += children[pid]
    return children


def children_of(pid: int) -> list[int]:
    return [child for child, parent in _parents().items() if parent == pid]


def is_live(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Tree:
    """This is a process's descendants at one moment."""

    def __init__(self, root: int) -> None:
        self.root = root
        now = time.monotonic()
        if _outsiders.root != root or now - _outsiders.since > _FORGET_AFTER:
            _outsiders.root, _outsiders.since, _outsiders.pids = root, now, frozenset()
        known = _outsiders.pids
        parents = _parents(known)
        self.children = _descend([root], parents)
        self.parents = {pid: parents[pid] for pid in self.children if pid != root}
        # A process whose parent ended during the pass may yet turn out to be ours.
        outside = parents.keys() - self.children.keys()
        listed = {0, *parents, *known}
        lost = [pid for pid in outside if parents[pid] not in listed]
        if _outsiders.root == root:
            _outsiders.pids = known | (outside - _descend(lost, parents).keys())

    def below(self, pids: Iterable[int]) -> list[int]:
        """Return these processes and their descendants, each parent before its children."""
        found, stack = [], [pid for pid in pids if pid in self.children][::-1]
        while stack:
            found.append(stack.pop())
            stack += reversed(self.children[found[-1]])
        return found

    def exceeds(self, most: int, pids: Collection[int] | None = None) -> bool:
        """Return whether more than ``most`` of the processes are alive. Zombies do not count."""
        pids = self.parents if pids is None else pids
        return len(pids) > most and sum(map(is_live, pids)) > most


def kill_trees(roots: Collection[int]) -> None:
    """Kill processes and all their descendants.

    All are frozen first: a tree that is killed while it grows leaves its newest members behind.
    """
    frozen: dict[int, psutil.Process] = {}
    seen: set[int] = set()
    while roots and (found := [pid for pid in _descend(roots, _parents()) if pid not in seen]):
        seen.update(found)
        for pid in found:
            with contextlib.suppress(psutil.Error):
                frozen[pid] = psutil.Process(pid)
                frozen[pid].suspend()
        roots = list(frozen)
    for process in frozen.values():
        with contextlib.suppress(psutil.Error):
            process.kill()
