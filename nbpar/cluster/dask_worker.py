"""This is all that runs in a Dask worker. It starts an agent for each kernel, and relays bytes.

The notebook's code and data are never unpickled here, so they cannot take the Dask worker down.
"""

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
from typing import Any

from distributed import get_worker, secede
from distributed.core import Status

from nbpar import system
from nbpar.errors import NbparError
from nbpar.system import Handle
from .host_protocol import HostIdentity
from .link import Link, LinkSegment

#: This request turns a comm to a Dask worker into a link.
OPERATION = "nbpar_link"
#: The name of a `hold` task starts with this.
HOLD_PREFIX = "nbpar-"
#: An agent gets this many seconds to end by itself.
_GRACE = 3.0
_AGENT = f"{__package__}.host.agent:main"


def accept_links(dask_worker: Any) -> HostIdentity:
    """Make this Dask worker accept links, and return which host it is on."""
    dask_worker.handlers[OPERATION] = _serve
    allocation = ""
    with contextlib.suppress(OSError):
        allocation = Path("/proc/self/cgroup").read_text("utf-8")
    name = os.environ.get("NBPAR_HOST") or socket.gethostname()
    return HostIdentity(name, dask_worker.ip, allocation)


async def has_file(path: str, content: bytes) -> bool:
    try:
        return await asyncio.to_thread(Path(path).read_bytes) == content
    except OSError:
        return False


def hold(key: str) -> None:
    """Keep Dask from retiring this worker as idle. This task takes none of its threads."""
    worker = get_worker()
    logging.getLogger("distributed.worker.state_machine").addFilter(_is_worth_logging)
    secede()
    while worker.status in (Status.running, Status.paused):
        if getattr(worker.state.tasks.get(key), "state", "cancelled") == "cancelled":
            return
        time.sleep(0.05)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop a closing Dask worker's warning that it cut a `hold` short, since no work is lost."""
    text = str(record.msg)
    return not (text.startswith("Async instruction") and f"'{HOLD_PREFIX}" in text)


class _AgentProcess:
    """This runs the agent, with a thread for each direction so that Dask's loop never waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.link = Link(loop, lambda *packet: self._inbox.put(packet))
        self._inbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._deadline = float("inf")
        self._launcher = system.Launcher(_AGENT)
        self._launcher.renew(dict(os.environ), fork=False)
        (self._child,) = self._launcher.start(1)
        self._writer = threading.Thread(target=self._relay_to_agent, name="nbpar-in", daemon=True)
        self._writer.start()
        threading.Thread(target=self._relay_to_kernel, name="nbpar-out", daemon=True).start()

    def end(self) -> None:
        """Ask the agent to end, so that it can clean up after its workers before it is killed."""
        self._deadline = min(self._deadline, time.monotonic() + _GRACE)
        self._inbox.put((pickle.dumps(("end",)), [], None))
        self._inbox.put(None)

    def _relay_to_agent(self) -> None:
        while packet := self._inbox.get():
            with contextlib.suppress(EOFError, OSError):
                self._send_to_agent(*packet)
            del packet

    def _send_to_agent(self, data: bytes, handles: list[Handle], error: NbparError | None) -> None:
        self._child.channel.send(pickle.dumps((data, error)), handles)

    def _relay_to_kernel(self) -> None:
        child, printed = self._child, b""
        sources: list[Any] = [child.channel, child.stdout, child.stderr]
        try:
            with contextlib.suppress(EOFError, OSError):
                while time.monotonic() < self._deadline:
                    ready = system.wait(sources, 1)
                    if child.stdout in ready or child.stderr in ready:
                        printed = (printed + child.stdout.read() + child.stderr.read())[-2000:]
                    if child.channel in ready:
                        self._send_to_kernel()
            code = child.exit_code()
            how = "was stopped" if code is None else system.describe_exit(code)
            lines = (printed + child.stderr.read()).decode(errors="replace").strip().splitlines()
            why = " ".join([f"nbpar's agent there {how}.", *lines[-1:]])
            self.link.send(pickle.dumps(("gone", why)))
        finally:
            self.end()
            self._launcher.kill([child], orphans=True)
            self._writer.join()
            self._launcher.close()
            child.close()

    def _send_to_kernel(self) -> None:
        frame, handles = self._child.channel.receive()
        data, sizes = pickle.loads(frame)
        self.link.send(data, list(map(LinkSegment, handles, sizes)))


async def _serve(comm: Any) -> Any:
    """Serve one kernel. However it ends, its comm closes, which ends the agent and the workers."""
    agent = _AgentProcess(asyncio.get_running_loop())
    try:
        with contextlib.suppress(OSError):
            await comm.write({"status": "OK"})
            await agent.link.serve(comm)
    finally:
        agent.end()
    return Status.dont_reply
