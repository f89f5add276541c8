"""This module wraps Job Objects, with which Windows kills a whole tree of processes."""

import ctypes
import sys
import threading

from nbpar.system.handle import Handle
from . import api

assert sys.platform == "win32"

_PROCESS_ID_LIST, _EXTENDED_LIMITS = 3, 9
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # This hides "python.exe has stopped working".
_MORE_DATA = 234


class JobObject:
    """This is a worker and all that it starts. Windows kills them when the job's handle closes."""

    def __init__(self) -> None:
        self.leader = 0
        self._handle = Handle(api.CreateJobObject(None, None))
        # The monitor's thread must not use the handle's number once Windows has reused it.
        self._lock = threading.RLock()
        limits = api.JobLimits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        pointer, size = ctypes.byref(limits), ctypes.sizeof(limits)
        api.SetInformationJobObject(self._handle.value, _EXTENDED_LIMITS, pointer, size)

    def begin_with(self, pid: int, process: Handle) -> None:
        self.leader = pid
        api.AssignProcessToJobObject(self._handle.value, process.value)

    def pids(self) -> list[int]:
        room = 64
        with self._lock:
            while self._handle.value >= 0:
                # A JOBOBJECT_BASIC_PROCESS_ID_LIST holds two 32-bit counts, and then the pids.
                answer = (ctypes.c_size_t * room)()
                size, first = ctypes.sizeof(answer), 8 // ctypes.sizeof(ctypes.c_size_t)
                job = self._handle.value
                if api.QueryInformationJobObject(job, _PROCESS_ID_LIST, answer, size, None):
                    listed = (ctypes.c_uint32 * 2).from_buffer(answer)[1]
                    return list(answer[first : first + listed])
                if ctypes.get_last_error() != _MORE_DATA:
                    break
                room *= 4
        return []

    def kill(self) -> None:
        with self._lock:
            if self._handle.value >= 0:
                api.TerminateJobObject(self._handle.value, 1)

    def close(self) -> None:
        with self._lock:
            self._handle.close()
