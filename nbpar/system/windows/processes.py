"""The table of processes, with their names. It needs no right to open any of them."""

from __future__ import annotations

import ctypes
import sys
import weakref
from typing import NamedTuple

from nbpar.system.handle import Handle

from . import api
from .jobs import Job

assert sys.platform == "win32"

_SNAP_PROCESSES = 2

#: By pid, the job of each worker that this process started.
jobs: weakref.WeakValueDictionary[int, Job] = weakref.WeakValueDictionary()


class Entry(NamedTuple):
    parent: int
    name: str


def table() -> dict[int, Entry]:
    value = api.CreateToolhelp32Snapshot(_SNAP_PROCESSES, 0)
    if value == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    snapshot, entry = Handle(value), api.ProcessEntry(size=ctypes.sizeof(api.ProcessEntry))
    found = {}
    more = api.Process32First(snapshot.value, ctypes.byref(entry))
    while more:
        found[entry.pid] = Entry(entry.parent, entry.name)
        more = api.Process32Next(snapshot.value, ctypes.byref(entry))
    return found


def parents() -> dict[int, int]:
    """Each process's parent. Windows has no subreaper, so a worker stands in for a dead one."""
    # Each worker has a console host, which would make it count twice. Under Wine it starts nameless.
    found = {p: e.parent for p, e in table().items() if e.name.lower() not in ("conhost.exe", "")}
    for reference in jobs.valuerefs():
        if job := reference():
            members = found.keys() & job.pids()
            found |= {
                pid: job.leader for pid in members - {job.leader} if found[pid] not in members
            }
    return found
