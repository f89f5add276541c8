"""In the notebook: the connection to one host's agent."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import pickle
import queue
import time
from collections.abc import Awaitable, Callable
from typing import Any

from nbpar import system
from nbpar.errors import NbparError, WorkerDied
from nbpar.runtime.pool.guarded import Breach
from nbpar.runtime.pool.worker import Host
from nbpar.watch.stats import HostStats

from .dask_worker import HostIdentity
from .host_protocol import WorkerExit, WorkerUpdate
from .link import Link, LinkSegment
from .remote_worker import RemoteWorker

_numbers = itertools.count(1)


class HostConnection(Host):
    """Usable at once: what is sent waits until the comm is there, or the host is lost."""

    def __init__(
        self,
        name: str,
        whereabouts: HostIdentity,
        gate: str,
        loop: asyncio.AbstractEventLoop,
        dial: Callable[[str], Awaitable[Any]],
    ) -> None:
        super().__init__(name, next(_numbers))
        self.whereabouts = whereabouts
        #: The address of the Dask worker through which it is reached.
        self.gate = gate
        self.link = Link(loop, self._hear)
        self.mirrors: dict[int, RemoteWorker] = {}
        #: By run, the limit that it has passed there.
        self.breaches: dict[int, Breach] = {}
        self.incidents: list[str] = []
        self.warm = 0
        #: The least that a chunk has taken beyond its work.
        self.round_trip = float("inf")
        self.why_lost = ""
        self.lost_at = 0.0
        self._comm: Any = None
        self._questions = itertools.count()
        self._answers: dict[int, queue.SimpleQueue[Any]] = {}
        self._pickles: list[LinkSegment] = []
        self._task = asyncio.run_coroutine_threadsafe(self._connect(dial), loop)

    async def _connect(self, dial: Callable[[str], Awaitable[Any]]) -> None:
        try:
            self._comm = await dial(self.gate)
        except Exception as error:
            self.lose(f"Its Dask worker at {self.gate} could not be reached: {error}")
            return
        try:
            await self.link.carry(self._comm)
        except OSError:
            self.lose(f"The connection to its Dask worker at {self.gate} closed.")
        except Exception as error:
            self.lose(f"The connection to it failed: {type(error).__name__}: {error}")

    def lose(self, why: str) -> None:
        if not self.lost:
            self.why_lost, self.lost_at, self.lost = why, time.monotonic(), True
            self.close(why)

    def close(self, why: str) -> None:
        """The agent then ends, with all that it started."""
        self.link.close()
        self._task.cancel()
        self._pickles = []
        for mirror in list(self.mirrors.values()):
            mirror.hear(WorkerUpdate(mirror.token, None, ending=WorkerExit(None, why)), [], None)
        for answers in list(self._answers.values()):
            answers.put(None)

    def disown(self) -> None:
        """In a forked copy of the notebook, whose socket would hide the notebook's death."""
        with contextlib.suppress(AttributeError, OSError), open(os.devnull, "rb") as null:
            os.dup2(null.fileno(), self._comm.stream.socket.fileno(), inheritable=False)

    def adopt(self, mirror: RemoteWorker) -> None:
        self.mirrors[mirror.token] = mirror
        if self.lost:
            self.close(self.why_lost)

    def tell(self, *note: Any) -> None:
        self.link.send_ahead(pickle.dumps(note, 5))

    def pose(self, *question: Any) -> Callable[[float], Any]:
        """Returns what waits for the answer, for at most so many seconds. None is no answer."""
        number = next(self._questions)
        answers = self._answers[number] = queue.SimpleQueue()
        self.tell("ask", number, *question)

        def wait(seconds: float) -> Any:
            try:
                return answers.get(timeout=0 if self.lost else max(0, seconds))
            except queue.Empty:
                return None
            finally:
                del self._answers[number]

        return wait

    def ask(self, *question: Any, patience: float) -> Any:
        answer = self.pose(*question)(patience)
        if answer is None:
            self.lose(f"It did not answer within {patience:g} s.")
            raise WorkerDied(f"The host {self.name} was lost.\n  {self.why_lost}")
        if isinstance(answer, NbparError):
            raise answer
        return answer

    def in_succession(self, segment: LinkSegment) -> LinkSegment:
        """A run's pickle, which has the variables first, and so often starts as the last one did."""
        if not self._pickles or self._pickles[-1].handle is not segment.handle:
            self._pickles = [*self._pickles[-1:], segment]
        return segment._replace(like=self._pickles[0] if len(self._pickles) > 1 else None)

    def end_run(self, number: int) -> None:
        self.tell("unwatch", number)
        self.used.pop(number, None)
        self.breaches.pop(number, None)
        del self._pickles[:-1]

    def _hear(self, data: bytes, handles: list[system.Handle], error: NbparError | None) -> None:
        kind, *parts = pickle.loads(data)
        if kind != "news":
            getattr(self, f"_on_{kind}")(*parts)
            return
        for news in parts[0]:
            if mirror := self.mirrors.get(news.token):
                mirror.hear(news, handles, error)

    def _on_answer(self, number: int, answer: Any) -> None:
        if answers := self._answers.get(number):
            answers.put(answer)

    def _on_stats(self, host_stats: HostStats, used: dict[int, int]) -> None:
        self.host_stats, self.used = host_stats, used

    def _on_breach(self, number: int, breach: Breach) -> None:
        self.breaches[number] = breach
        for mirror in list(self.mirrors.values()):
            mirror.wake()

    def _on_hint(self, token: int, text: str) -> None:
        if mirror := self.mirrors.get(token):
            mirror.hints.append(f"{self.name} {text}")

    def _on_incident(self, text: str) -> None:
        self.incidents.append(f"On {self.name}: {text}")

    def _on_gone(self, why: str) -> None:
        self.lose(why)
