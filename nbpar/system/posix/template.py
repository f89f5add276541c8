"""The template is a clean process that imports heavy libraries once, and forks the workers.

Importing torch takes seconds and much memory in each spawned worker, and forking the kernel would
copy its threads' locks. Workers forked from the template start at once and share its pages. It must
never run a torch operation or touch CUDA, because their threads do not survive a fork.

The supervisor sends it "preload" and "fork" requests. After a preload it calls `prepare`, in the
module of the workers' entry point, to set up what all of them inherit. If the template dies, the
supervisor spawns the workers that were not yet forked.
"""

import contextlib
import gc
import importlib
import os
import pickle
import sys
import time
import warnings
from typing import NoReturn

from nbpar.system.handle import Handle
from nbpar.system.launch import resolve
from . import child
from .channel import Channel

assert sys.platform != "win32"


def main(entry: str, supervisor: int, channel_fd: int) -> NoReturn:
    child.die_with(supervisor)
    channel = Channel(Handle(channel_fd))
    gc.disable()  # Imports make little garbage, and looking for it takes a tenth of their time.
    resolve(entry)
    while True:
        try:
            data, handles = channel.receive()
        except EOFError:
            os._exit(0)
        kind, *args = pickle.loads(data)
        if kind == "preload":
            _preload(*args)
            resolve(f"{entry.partition(':')[0]}:prepare")()
        elif forked := _fork_all(channel, args[0], handles):
            _become_worker(entry, supervisor, *forked)
        del handles


def _preload(modules: list[str], path: list[str]) -> None:
    sys.path[:] = path
    importlib.invalidate_caches()
    for module in modules:
        # A worker that needs the module will meet the error itself, and can report it.
        with contextlib.suppress(Exception):
            importlib.import_module(module)


def _fork() -> int:
    with warnings.catch_warnings():
        # The idle threads of OpenBLAS and Arrow's allocator have fork handlers of their own.
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()


def _fork_all(
    channel: Channel, tokens: list[int], handles: list[Handle]
) -> tuple[int, list[Handle]] | None:
    """Fork the workers from an intermediate process that exits, so the supervisor adopts them.

    The supervisor then learns how each one ends, and the template's death harms none of them.
    In a worker, return that process's pid and the worker's handles. In the template, return None.
    """
    gc.freeze()  # A collection in a worker would write to, and so copy, every object's page.
    if parent := _fork():
        if os.waitpid(parent, 0)[1]:
            os._exit(1)  # The supervisor spawns the workers that are missing.
        return None
    parent, pids = os.getpid(), {}
    try:
        for token in tokens:
            own = [handles.pop(0) for _ in range(child.FDS_PER_CHILD)]
            pids[token] = _fork()
            if not pids[token]:
                channel.close()
                handles.clear()
                return parent, own
        channel.send(pickle.dumps(pids))
    except BaseException:
        os._exit(1)
    os._exit(0)


def _become_worker(entry: str, supervisor: int, parent: int, own: list[Handle]) -> NoReturn:
    os.setsid()
    channel, page, stdout, stderr = own
    for handle, fd in ((stdout, 1), (stderr, 2)):
        os.dup2(handle.value, fd)
        handle.close()
    gc.enable()
    while os.getppid() == parent:
        time.sleep(0.001)
    child.main(entry, supervisor, channel.detach(), page.detach())
