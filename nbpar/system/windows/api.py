"""This module declares the few kernel32 calls that the standard library does not wrap."""

import ctypes
import sys
from ctypes import c_int, c_size_t, c_ssize_t, c_uint32, c_void_p
from typing import Any

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)


def _plain(name: str, result: Any, *args: Any) -> Any:
    function = _kernel32[name]
    function.restype, function.argtypes = result, args
    return function


def _checked(name: str, result: Any, *args: Any) -> Any:
    def check(value: Any, *_: Any) -> Any:
        if not value:
            raise ctypes.WinError(ctypes.get_last_error())
        return value

    function = _plain(name, result, *args)
    function.errcheck = check
    return function


CreateFileMapping = _checked(
    "CreateFileMappingW", c_void_p, c_void_p, c_void_p, c_uint32, c_uint32, c_uint32, c_void_p
)
MapViewOfFile = _checked("MapViewOfFile", c_void_p, c_void_p, *[c_uint32] * 3, c_size_t)
UnmapViewOfFile = _checked("UnmapViewOfFile", c_int, c_void_p)
LockFile = _checked("LockFile", c_int, c_void_p, *[c_uint32] * 4)
UnlockFile = _checked("UnlockFile", c_int, c_void_p, *[c_uint32] * 4)
CreateEvent = _checked("CreateEventW", c_void_p, c_void_p, c_int, c_int, c_void_p)
SetEvent = _checked("SetEvent", c_int, c_void_p)
CreateJobObject = _checked("CreateJobObjectW", c_void_p, c_void_p, c_void_p)
AssignProcessToJobObject = _checked("AssignProcessToJobObject", c_int, c_void_p, c_void_p)
TerminateJobObject = _checked("TerminateJobObject", c_int, c_void_p, c_uint32)
SetInformationJobObject = _checked(
    "SetInformationJobObject", c_int, c_void_p, c_int, c_void_p, c_uint32
)
QueryInformationJobObject = _plain(
    "QueryInformationJobObject", c_int, c_void_p, c_int, c_void_p, c_uint32, c_void_p
)
CreateToolhelp32Snapshot = _plain("CreateToolhelp32Snapshot", c_ssize_t, c_uint32, c_uint32)
Process32First = _plain("Process32FirstW", c_int, c_void_p, c_void_p)
Process32Next = _plain("Process32NextW", c_int, c_void_p, c_void_p)
GlobalMemoryStatusEx = _checked("GlobalMemoryStatusEx", c_int, c_void_p)
OpenProcess = _plain("OpenProcess", c_ssize_t, c_uint32, c_int, c_uint32)
GetProcessMemoryInfo = _plain("K32GetProcessMemoryInfo", c_int, c_void_p, c_void_p, c_uint32)


class MemoryStatus(ctypes.Structure):
    """This is Windows's MEMORYSTATUSEX structure."""

    _fields_ = (
        ("size", c_uint32),
        ("load", c_uint32),
        ("physical", ctypes.c_uint64),
        ("physical_free", ctypes.c_uint64),
        ("commit_limit", ctypes.c_uint64),
        ("commit_free", ctypes.c_uint64),
        ("virtual", ctypes.c_uint64 * 3),
    )


class MemoryCounters(ctypes.Structure):
    """This is Windows's PROCESS_MEMORY_COUNTERS_EX2 structure. Only one field is used."""

    _fields_ = (
        ("size", c_uint32),
        ("faults", c_uint32),
        ("older_counters", c_size_t * 9),
        ("private_working_set", c_size_t),
        ("shared_commit", ctypes.c_uint64),
    )


class ProcessEntry(ctypes.Structure):
    """This is Windows's PROCESSENTRY32W structure."""

    _fields_ = (
        ("size", c_uint32),
        ("usage", c_uint32),
        ("pid", c_uint32),
        ("heap", c_size_t),
        ("module", c_uint32),
        ("threads", c_uint32),
        ("parent", c_uint32),
        ("priority", ctypes.c_int32),
        ("flags", c_uint32),
        ("name", ctypes.c_wchar * 260),
    )


class JobLimits(ctypes.Structure):
    """This is Windows's JOBOBJECT_EXTENDED_LIMIT_INFORMATION structure. Only the flags are used."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", c_uint32),
        ("working_set", c_size_t * 2),
        ("processes", c_uint32),
        ("affinity", c_size_t),
        ("classes", c_uint32 * 2),
        ("io", ctypes.c_uint64 * 6),
        ("memory", c_size_t * 4),
    )
