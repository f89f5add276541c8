"""This module raises the limit on open descriptors, and explains what is using it up."""

import contextlib
import os
import stat
import sys
from collections import Counter

if sys.platform != "win32":
    import resource

#: Higher limits slow down programs that close every possible descriptor. The second is for macOS.
_WANTED = (65_536, 10_240)
#: Below this, a kernel and its workers use up the limit with no leak.
_FEW = 128


def raise_limit() -> None:
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in _WANTED:
            target = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            with contextlib.suppress(ValueError, OSError):
                if 0 <= soft < target:
                    resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
                return


def _kind(fd: int) -> tuple[str, str]:
    mode, target = os.fstat(fd).st_mode, ""
    with contextlib.suppress(OSError):
        target = os.readlink(f"/proc/self/fd/{fd}")
    if target.startswith("/dev/shm/torch_"):
        return "tensors that torch shared", "Keep copies of them (tensor.clone()) instead."
    if stat.S_ISSOCK(mode):
        return "sockets", "Close connections after use, or open one with nbpar.per_worker."
    if stat.S_ISFIFO(mode):
        return "pipes", "Wait for subprocesses, and close their streams."
    folder = f" in {os.path.dirname(target)}" if target.startswith("/") else ""
    return f"files{folder}", "Open them in a `with` block, so that they are closed."


def describe_open() -> str:
    """Describe what most of this process's descriptors are. This needs no free descriptor."""
    limit = 8192
    if sys.platform != "win32":
        limit = min(resource.getrlimit(resource.RLIMIT_NOFILE)[0] % (1 << 31), 1 << 20)
    if limit < _FEW:
        return f"The limit is only {limit} descriptors: raise it (ulimit -n)."
    kinds: Counter[tuple[str, str]] = Counter()
    for fd in range(limit):
        with contextlib.suppress(OSError):
            kinds[_kind(fd)] += 1
    if kinds.total() < limit / 2 and sys.platform != "win32":
        return f"The limit is {limit:,} descriptors. The code in the traceback had opened them, and let go as it failed."
    # `most_common` would import a module, which needs a free descriptor.
    (kind, remedy), count = max(kinds.items(), key=lambda pair: pair[1])
    return f"Of {kinds.total():,} open descriptors, {count:,} are {kind}. {remedy}"
