"""All that runs inside a Dask worker. It starts an agent for each notebook, and passes bytes on.

The notebook's code and data are never opened here, so they cannot take the Dask worker down.
"""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import pickle
import queue
import socket
import threading
import time
from pathlib import Path
from typing import Any, NamedTuple

from distributed import get_worker, secede
from distributed.core import Status

from nbpar import system
from nbpar.errors import NbparError

from .link import Link, LinkSegment

#: The request that turns a comm to a Dask worker into a link.
OPERATION = "nbpar_link"
#: How the name of a `hold` task starts.
HOLD = "nbpar-"
#: Seconds that an agent gets to end by itself.
_PARTING = 3.0
_AGENT = f"{__package__}.agent:main"


class HostIdentity(NamedTuple):
    """Dask workers that agree on all of this are one host."""

    name: str
    address: str
    #: Two batch jobs on one node each have their own share of it.
    allocation: str


def open_gate(dask_worker: Any) -> HostIdentity:
    dask_worker.handlers[OPERATION] = _serve
    allocation = ""
    with contextlib.suppress(OSError):
        allocation = Path("/proc/self/cgroup").read_text("utf-8")
    name = os.environ.get("NBPAR_HOST") or socket.gethostname()
    return HostIdentity(name, dask_worker.ip, allocation)


async def sees(path: str, content: bytes) -> bool:
    try:
        return await asyncio.to_thread(Path(path).read_bytes) == content
    except OSError:
        return False


def hold(key: str) -> None:
    """A task that uses no thread, and keeps Dask from retiring this worker as idle."""
    worker = get_worker()
    logging.getLogger("distributed.worker.state_machine").addFilter(_is_news)
    secede()
    while worker.status in (Status.running, Status.paused):
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            return
        time.sleep(0.05)


def _is_news(record: logging.LogRecord) -> bool:
    """A Dask worker that closes warns of each task that it cuts short, and ours has no work to lose."""
    return not str(record.msg).startswith("Async instruction") or f"'{HOLD}" not in str(record.msg)


class _Agent:
    """The agent's process, and a thread for each direction, so that Dask's loop never waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.link = Link(loop, lambda *note: self._inbox.put(note))
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deadline = float("inf")
        self._launcher = system.Launcher(_AGENT)
        self._launcher.renew(dict(os.environ), fork=False)
        (self._child,) = self._launcher.start(1)
        self._writer = threading.Thread(target=self._pass_in, name="nbpar-in", daemon=True)
        self._writer.start()
        threading.Thread(target=self._pass_out, name="nbpar-out", daemon=True).start()

    def end(self) -> None:
        """Asked first, so that it can remove what its workers leave behind."""
        self._deadline = min(self._deadline, time.monotonic() + _PARTING)
        self._inbox.put((pickle.dumps(("end",)), [], None))
        self._inbox.put(None)

    def _pass_in(self) -> None:
        while note := self._inbox.get():
            with contextlib.suppress(EOFError, OSError):
                self._pass_one_in(*note)
            del note

    def _pass_one_in(
        self, data: bytes, handles: list[system.Handle], error: NbparError | None
    ) -> None:
        self._child.channel.send(pickle.dumps((data, error)), handles)

    def _pass_out(self) -> None:
        child, said = self._child, b""
        sources: list[Any] = [child.channel, child.stdout, child.stderr]
        try:
            with contextlib.suppress(EOFError, OSError):
                while time.monotonic() < self._deadline:
                    ready = system.wait(sources, 1)
                    if child.stdout in ready or child.stderr in ready:
                        said = (said + child.stdout.read() + child.stderr.read())[-2000:]
                    if child.channel in ready:
                        self._pass_one_out()
            code = child.exit_code()
            how = "was stopped" if code is None else system.describe_exit(code)
            last = (said + child.stderr.read()).decode(errors="replace").strip().splitlines()[-1:]
            why = " ".join([f"nbpar's agent there {how}.", *last])
            self.link.send(pickle.dumps(("gone", why)))
        finally:
            self.end()
            self._launcher.kill([child], orphans=True)
            self._writer.join()
            self._launcher.close()
            child.close()

    def _pass_one_out(self) -> None:
        frame, handles = self._child.channel.receive()
        data, sizes = pickle.loads(frame)
        self.link.send(data, list(map(LinkSegment, handles, sizes)))


async def _serve(comm: Any) -> Any:
    """However the notebook ends, its comm closes, and that ends the agent and its workers."""
    agent = _Agent(asyncio.get_running_loop())
    try:
        with contextlib.suppress(OSError):
            await comm.write({"status": "OK"})
            await agent.link.carry(comm)
    finally:
        agent.end()
    return Status.dont_reply
