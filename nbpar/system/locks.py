"""This module locks single bytes of a file. Locks work over NFS and SMB, and end with a process."""

import contextlib
import errno
import os
import sys
import threading
import weakref

if sys.platform == "win32":
    import msvcrt

    from .windows import api

    def _set(fd: int, byte: int, locked: bool) -> None:
        # msvcrt.locking would do, but under Wine it fails without saying why.
        (api.LockFile if locked else api.UnlockFile)(msvcrt.get_osfhandle(fd), byte, 0, 1, 0)

else:
    import fcntl

    def _set(fd: int, byte: int, locked: bool) -> None:
        # With flock, a forked child would keep the lock after its parent was killed.
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN, 1, byte)


_TAKEN = (errno.EACCES, errno.EAGAIN, errno.EDEADLK)
#: On macOS, ENOTSUP is another number than EOPNOTSUPP, and SMB shares answer with it.
_UNSUPPORTED = ("ENOLCK", "ENOSYS", "EOPNOTSUPP", "ENOTSUP", "EINVAL")


class _File:
    """This is a lock file. It is opened once, as closing any descriptor ends all of its locks."""

    def __init__(self, path: str) -> None:
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.held: set[int] = set()
        weakref.finalize(self, os.close, self.fd)


_files: weakref.WeakValueDictionary[tuple[int, ...], _File] = weakref.WeakValueDictionary()
_mutexes: dict[int, threading.RLock] = {}


def _mutex() -> threading.RLock:
    return _mutexes.setdefault(os.getpid(), threading.RLock())


def _key(path: str) -> tuple[int, ...]:
    status = os.stat(path)
    return os.getpid(), status.st_dev, status.st_ino


class ByteLock:
    """This is a lock on one byte of a file, which is held until it is released or dropped."""

    def __init__(self, file: _File, byte: int, *, enforced: bool) -> None:
        #: This is False on a file system that has no locks, where only this process is kept out.
        self.enforced = enforced
        file.held.add(byte)
        self._release = weakref.finalize(self, _release, file, byte)

    def release(self) -> None:
        self._release()


def _release(file: _File, byte: int) -> None:
    with _mutex(), contextlib.suppress(OSError):
        file.held.discard(byte)
        _set(file.fd, byte, False)


def try_lock(path: str, byte: int) -> ByteLock | None:
    """Lock a byte of a file. Return None if any process, even this one, has locked it."""
    with _mutex():
        file = _files.get(_key(path)) if os.path.exists(path) else None
        if file is None:
            file = _File(path)
            _files[_key(path)] = file
        if byte in file.held:
            return None
        try:
            _set(file.fd, byte, True)
        except OSError as error:
            if error.errno in _TAKEN:
                return None
            if error.errno not in (getattr(errno, name) for name in _UNSUPPORTED):
                raise
            return ByteLock(file, byte, enforced=False)
        return ByteLock(file, byte, enforced=True)
