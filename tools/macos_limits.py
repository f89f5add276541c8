"""This module makes a Python on Linux as limited as one on macOS.

`elsewhere.py macos` loads it at start-up.
Each limit is given with its source: a file of Apple's kernel (xnu 11417), or a library's own.
"""

import _multiprocessing
import contextlib
import errno
import fcntl
import functools
import mmap
import os
import resource
import socket
import stat
import struct
import sys
import termios
from collections import namedtuple
from importlib.machinery import PathFinder

SOCKET_BUFFER = 8192  # PIPSIZ, uipc_usrreq.c
PAGE = 16384  # Apple silicon


def refuse(code):
    raise OSError(code, os.strerror(code))


def remove(owner, names):
    for name in names.split():
        with contextlib.suppress(AttributeError):
            delattr(owner, name)


def is_nbpar(frame):
    return frame.f_globals.get("__name__", "").partition(".")[0] == "nbpar"


# Python's manual gives these as unavailable.
remove(
    os, "memfd_create eventfd pidfd_open pipe2 posix_fadvise posix_fallocate fdatasync O_TMPFILE"
)
remove(os, "sched_getaffinity sched_setaffinity splice copy_file_range waitid")
remove(socket, "MSG_CMSG_CLOEXEC SO_PEERCRED")
remove(fcntl, "F_OFD_GETLK F_OFD_SETLK F_SETPIPE_SZ F_ADD_SEALS")
remove(mmap, "MAP_POPULATE MADV_HUGEPAGE MADV_REMOVE")
mmap.PAGESIZE = mmap.ALLOCATIONGRANULARITY = PAGE


#: These open files for their callers.
GO_BETWEENS = ("pathlib", "glob", "os", "nbpar.notebook.loop.tracking.files")


def audit(event, args):
    if event in ("open", "os.listdir", "os.scandir"):
        if str(args[0]).startswith(("/proc", "/sys", "/dev/shm")):
            frame = sys._getframe(1)
            while frame.f_back and frame.f_globals.get("__name__") in GO_BETWEENS:
                frame = frame.f_back
            if is_nbpar(frame):  # psutil still needs them, in place of macOS's own calls.
                refuse(errno.ENOENT)
    elif event == "socket.bind" and isinstance(args[1], str) and len(args[1]) >= 104:
        raise OSError("AF_UNIX path too long")  # sun_path, un.h
    elif event == "resource.setrlimit" and args[0] == resource.RLIMIT_NOFILE and args[1][0] > 10240:
        raise ValueError("current limit exceeds maximum limit")  # OPEN_MAX, syslimits.h


sys.addaudithook(audit)


class SemLock(_multiprocessing.SemLock):
    SEM_VALUE_MAX = 32767  # semaphore.h

    def __new__(cls, kind, value, maxvalue, name, unlink):
        if len(name) > 31:  # PSEMNAMLEN, posix_sem.h
            refuse(errno.ENAMETOOLONG)
        return super().__new__(cls, kind, value, maxvalue, name, unlink)

    def _get_value(self):
        raise NotImplementedError  # as multiprocessing's manual says of Queue.qsize


_multiprocessing.SemLock = SemLock
_Socket, _socketpair = socket.socket.__base__, socket.socketpair


def socketpair(*args):
    ends = _socketpair(*args)
    for end in ends:
        end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BUFFER // 2)  # Linux doubles it.
    return ends


def sendall(self, data, *args):
    if memoryview(data).nbytes >= 1 << 31:  # sosend, uipc_socket.c
        refuse(errno.EINVAL)
    return _Socket.sendall(self, data, *args)


def recv_into(self, buffer, size=0, *args):
    if (size or memoryview(buffer).nbytes) >= 1 << 31:  # recvit, uipc_syscalls.c
        refuse(errno.EINVAL)
    return _Socket.recv_into(self, buffer, size, *args)


def sendmsg(self, buffers, extra=(), *args):
    unread = int.from_bytes(fcntl.ioctl(self, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
    if extra and unread >= SOCKET_BUFFER:  # sosendcheck, uipc_socket.c: it does not block.
        refuse(errno.EMSGSIZE)
    return _Socket.sendmsg(self, buffers, extra, *args)


def holders(fd):
    """Return how many descriptors of this socket are open in processes of this Python."""
    wanted, python = os.readlink(f"/proc/self/fd/{fd}"), os.readlink("/proc/self/exe")
    count = 0
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/exe") == python:
                for number in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        count += os.readlink(f"/proc/{pid}/fd/{number}") == wanted
    return count


def recvmsg(self, *args):
    message = _Socket.recvmsg(self, *args)
    if message[2] & socket.MSG_CTRUNC:  # unp_externalize, uipc_usrreq.c: all or none.
        for *_, fds in message[1]:
            for fd in memoryview(fds).cast("i"):
                os.close(fd)
        refuse(errno.EMSGSIZE)
    for *_, fds in message[1]:
        for fd in memoryview(fds).cast("i"):
            # unp_gc, uipc_usrreq.c, may flush a socket that is held only by a message. Here it does.
            if stat.S_ISSOCK(os.fstat(fd).st_mode) and holders(fd) == 1:
                end = socket.socket(fileno=fd)
                end.shutdown(socket.SHUT_RD)
                end.detach()
    return message


socket.socketpair = socketpair
for method in (sendall, recv_into, sendmsg, recvmsg):
    setattr(socket.socket, method.__name__, method)


def limit_psutil(psutil):
    """Remove what psutil's manual says macOS lacks, and refuse another process's USS."""
    remove(psutil.Process, "rlimit cpu_affinity io_counters memory_maps")
    quick, full = psutil.Process.memory_info, psutil.Process.memory_full_info
    fields = namedtuple("pmem", "rss vms")

    def memory_info(self):
        return fields(*quick(self)[:2]) if is_nbpar(sys._getframe(1)) else quick(self)

    def memory_full_info(self):
        if self.pid != os.getpid() and is_nbpar(sys._getframe(1)):
            raise psutil.AccessDenied(self.pid)
        return full(self)

    psutil.Process.memory_info = functools.wraps(quick)(memory_info)
    psutil.Process.memory_full_info = memory_full_info
    type(psutil.virtual_memory()).wired = 0


def limit_ctypes(ctypes):
    """Add libproc's proc_pid_rusage, with the one field that nbpar reads (resource.h)."""

    def proc_pid_rusage(pid, flavor, usage):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/statm") as file:
            _, resident, backed = map(int, file.read().split()[:3])
            footprint = (resident - backed) * resource.getpagesize()
            struct.pack_into("16s10Q", usage, 0, b"", *[0] * 7, footprint, 0, 0)
            return 0
        return -1

    ctypes.CDLL.proc_pid_rusage = staticmethod(proc_pid_rusage)
    ctypes.CDLL.sysctlbyname = staticmethod(lambda *_: 0)  # Memory pressure stays normal.


def limit_multiprocessing(context):
    context._default_context._default_context = context._concrete_contexts["spawn"]


CHANGES = {
    "ctypes": limit_ctypes,
    "psutil": limit_psutil,
    "multiprocessing.context": limit_multiprocessing,
}


class AfterImport:
    """This finder changes a module once something imports it, so that start-up stays light."""

    def find_spec(self, name, path, target=None):
        if name in CHANGES and (spec := PathFinder.find_spec(name, path)):
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (run(module), CHANGES[name](module))
            return spec
        return None


sys.meta_path.insert(0, AfterImport())
