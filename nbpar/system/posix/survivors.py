"""This module finds what the workers had started, after their supervisor was killed.

The workers die with the supervisor, and their subprocesses are then in nobody's tree. Each is still
known by its session, which its worker led, or by a variable that it has inherited. Only one that
has both a new session and a new environment cannot be found.
"""

import contextlib
import os
import sys
from collections.abc import Container

import psutil

from nbpar.system.launch import LAUNCHER_VARIABLE
from nbpar.system.tree import is_live, kill_trees

assert sys.platform != "win32"

#: A process that forks and exits can slip away from one search, so there are up to this many.
_ROUNDS = 20


def _is_survivor(pid: int, sessions: Container[int], launcher_id: str) -> bool:
    with contextlib.suppress(psutil.Error, OSError):
        return (
            os.getsid(pid) in sessions
            or psutil.Process(pid).environ().get(LAUNCHER_VARIABLE) == launcher_id
        )
    return False


def kill_survivors(sessions: Container[int], launcher_id: str) -> None:
    """Kill the processes in these sessions or with this launcher's id, and their descendants."""
    for _ in range(_ROUNDS):
        found = [p for p in psutil.pids() if _is_survivor(p, sessions, launcher_id) and is_live(p)]
        if not found:
            return
        kill_trees(found)
