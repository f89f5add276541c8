"""This module lists all processes, with their names. It needs no right to open any of them."""

import ctypes
import sys
import weakref
from typing import NamedTuple

from nbpar.system.handle import Handle
from . import api
from .jobs import JobObject

assert sys.platform == "win32"

_SNAP_PROCESSES = 2

#: This maps the pid of each worker that this process started to its job.
jobs: weakref.WeakValueDictionary[int, JobObject] = weakref.WeakValueDictionary()


class ProcessRow(NamedTuple):
    """This is one row of the table of processes."""

    parent: int
    name: str


def table() -> dict[int, ProcessRow]:
    value = api.CreateToolhelp32Snapshot(_SNAP_PROCESSES, 0)
    if value == -1:
        raise ctypes.WinError(ctypes.get_last_error())
    snapshot, entry = Handle(value), api.ProcessEntry(size=ctypes.sizeof(api.ProcessEntry))
    found = {}
    more = api.Process32First(snapshot.value, ctypes.byref(entry))
    while more:
        found[entry.pid] = ProcessRow(entry.parent, entry.name)
        more = api.Process32Next(snapshot.value, ctypes.byref(entry))
    return found


def parents() -> dict[int, int]:
    """Map each process to its parent. Windows has no subreaper, so a worker's orphans go to it."""
    # A worker's console host, which under Wine starts nameless, would make it count twice.
    found = {p: e.parent for p, e in table().items() if e.name.lower() not in ("conhost.exe", "")}
    for reference in jobs.valuerefs():
        if job := reference():
            members = found.keys() & job.pids()
            orphans = [pid for pid in members - {job.leader} if found[pid] not in members]
            found |= dict.fromkeys(orphans, job.leader)
    return found
