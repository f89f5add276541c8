"""A host connection is the kernel's end of the link to one host's agent."""

import asyncio
import contextlib
import itertools
import os
import pickle
import queue
import time
from asyncio import AbstractEventLoop
from collections.abc import Callable
from typing import Any

from nbpar.cluster.host_protocol import HostIdentity, WorkerExit, WorkerUpdate
from nbpar.cluster.link import Link, LinkSegment
from nbpar.errors import NbparError, WorkerDied
from nbpar.runtime.pool.guarded import Breach
from nbpar.runtime.pool.worker import Host
from nbpar.system import Handle
from nbpar.watch.stats import HostStats
from .dask_client import DaskClient, cluster_timeout
from .remote_process import RemoteProcess

_numbers = itertools.count(1)


class HostConnection(Host):
    """This is a host, as reached through the Dask worker at ``via``.

    It is usable at once: what is sent waits until the comm is open, or the host is lost.
    """

    def __init__(
        self, name: str, identity: HostIdentity, via: str, loop: AbstractEventLoop, dask: DaskClient
    ) -> None:
        super().__init__(name, next(_numbers))
        self.identity, self.via = identity, via
        self.link = Link(loop, self._on_packet)
        self.processes: dict[int, RemoteProcess] = {}
        #: This maps a run's number to the limit that the run has passed on this host.
        self.breaches: dict[int, Breach] = {}
        self.incidents: list[str] = []
        self.warm = 0
        #: This is the least time that a chunk has taken beyond its work.
        self.round_trip = float("inf")
        self.why_lost = ""
        self.lost_at = 0.0
        self._comm: Any = None
        self._questions = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        self._pickles: list[LinkSegment] = []
        self._task = asyncio.run_coroutine_threadsafe(self._connect(dask), loop)

    async def _connect(self, dask: DaskClient) -> None:
        try:
            self._comm = await dask.open_comm(self.via)
        except Exception as error:
            self.mark_lost(f"Its Dask worker at {self.via} could not be reached: {error}")
            return
        try:
            await self.link.serve(self._comm)
        except OSError:
            self.mark_lost(f"The connection to its Dask worker at {self.via} closed.")
        except Exception as error:
            self.mark_lost(f"The connection to it failed: {type(error).__name__}: {error}")

    def mark_lost(self, why: str) -> None:
        if not self.lost:
            self.why_lost, self.lost_at, self.lost = why, time.monotonic(), True
            self.close(why)

    def close(self, why: str) -> None:
        """Close the link, which ends the agent and all that it started."""
        self.link.close()
        self._task.cancel()
        self._pickles = []
        for process in list(self.processes.values()):
            process.apply(WorkerUpdate(process.token, exit=WorkerExit(None, why)), [], None)
        for answers in list(self._answers.values()):
            answers.put(None)

    def drop_socket(self) -> None:
        """Let go of the socket in a fork of the kernel, where it would hide the kernel's death."""
        with contextlib.suppress(AttributeError, OSError), open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), self._comm.stream.socket.fileno(), inheritable=False)

    def add_process(self, token: int) -> RemoteProcess:
        process = self.processes[token] = RemoteProcess(token, self, self.notify)
        if self.lost:
            self.close(self.why_lost)
        return process

    def notify(self, *packet: Any) -> None:
        self.link.send_urgent(pickle.dumps(packet, 5))

    def start_asking(self, *question: Any) -> Callable[[float], Any]:
        """Ask the agent, and return a function that waits for the answer, or returns None."""
        number = next(self._questions)
        answers = self._answers[number] = queue.SimpleQueue()
        self.notify("ask", number, *question)

        def wait(seconds: float) -> Any:
            try:
                return answers.get(timeout=0 if self.lost else max(0, seconds))
            except queue.Empty:
                return None
            finally:
                del self._answers[number]

        return wait

    def ask(self, *question: Any) -> Any:
        timeout = cluster_timeout()
        answer = self.start_asking(*question)(timeout)
        if answer is None:
            self.mark_lost(f"It did not answer within {timeout:g} s.")
            raise WorkerDied(f"The host {self.name} was lost.\n  {self.why_lost}")
        if isinstance(answer, NbparError):
            raise answer
        return answer

    def with_last_pickle(self, segment: LinkSegment) -> LinkSegment:
        """Pair a run's pickle with the last one, which often starts with the same variables."""
        if not self._pickles or self._pickles[-1].handle is not segment.handle:
            self._pickles = [*self._pickles[-1:], segment]
        return segment._replace(like=self._pickles[0] if len(self._pickles) > 1 else None)

    def end_run(self, number: int) -> None:
        self.notify("unwatch", number)
        self.used.pop(number, None)
        self.breaches.pop(number, None)
        del self._pickles[:-1]

    def _on_packet(self, data: bytes, handles: list[Handle], error: NbparError | None) -> None:
        kind, *parts = pickle.loads(data)
        if kind != "updates":
            getattr(self, f"_on_{kind}")(*parts)
            return
        for update in parts[0]:
            if process := self.processes.get(update.token):
                process.apply(update, handles, error)

    def _on_answer(self, number: int, answer: Any) -> None:
        if answers := self._answers.get(number):
            answers.put(answer)

    def _on_stats(self, host_stats: HostStats, used: dict[int, int]) -> None:
        self.host_stats, self.used = host_stats, used

    def _on_breach(self, number: int, breach: Breach) -> None:
        self.breaches[number] = breach
        for process in list(self.processes.values()):
            process.wake()

    def _on_hint(self, token: int, text: str) -> None:
        if process := self.processes.get(token):
            process.hints.append(f"{self.name} {text}")

    def _on_incident(self, text: str) -> None:
        self.incidents.append(f"On {self.name}: {text}")

    def _on_gone(self, why: str) -> None:
        self.mark_lost(why)
