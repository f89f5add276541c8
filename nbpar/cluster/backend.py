"""A Dask cluster as a pool of workers. A thread of a Dask worker is a slot for one of them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from nbpar import system, units
from nbpar.errors import NbparError
from nbpar.runtime.common import interrupts
from nbpar.runtime.common.at_import import PRELOADED
from nbpar.runtime.common.hooks import Rendezvous
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.pool.guarded import GuardedRun
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Host, Worker

from . import host_environment
from .dask_client import DaskClient, patience
from .dask_worker import HostIdentity
from .host_protocol import LeaseRequest
from .hosts import HostConnection
from .placement import HostPlacer
from .remote_guards import RemoteGuards, limits_of
from .remote_worker import RemoteStream, RemoteWorker

_TICK = 0.5
#: How long to wait for word that killed workers are gone.
_KILLING = 1.0


class Cluster(Backend):
    remote = True

    def __init__(self, on: Any, connected: list[Cluster]) -> None:
        """``connected`` lists the open clusters. This one removes itself when it closes."""
        self.on, self._connected = on, connected
        self.leased = set()
        self._access = DaskClient(on)
        self._roster = HostPlacer(self._access)
        self._hosts: dict[HostIdentity, HostConnection] = {}
        self._watched: dict[GuardedRun, RemoteGuards] = {}
        self._tokens = itertools.count()
        # Reentrant, because the collector may close an abandoned imap at any point.
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self.used_at = time.monotonic()
        # Not the client's loop, which would stop with the client and leave the comms open.
        self._loop = asyncio.SelectorEventLoop()
        for job, name in ((self._run_loop, "nbpar-links"), (self._keep_house, "nbpar-cluster")):
            threading.Thread(target=job, name=name, daemon=True).start()

    def slots(self) -> int:
        """Waits a while for there to be any."""
        return self._roster.await_slots(1, self._hosts)

    def fit(self, wanted: int, fewest: int, options: Options) -> int:
        return min(wanted, self._roster.await_slots(fewest, self._hosts))

    def lease(self, count: int, options: Options, into: list[Worker]) -> None:
        if into:
            self._add(count, options, into)
        while not into:
            if not (self._roster.hosts and self._roster.is_fresh(self._hosts)):
                self.slots()
            self._add(count, options, into)

    def _add(self, count: int, options: Options, into: list[Worker]) -> None:
        self._require_open()
        with interrupts.deferred(), self._lock:
            taken = Counter(cast(HostConnection, worker.host).whereabouts for worker in into)
            places = self._roster.place(count, taken, self._hosts)
            if places and any(POOL.modules.reloaded()):
                POOL.outdate()  # It will not hear of that reload itself.
            for whereabouts, more in places.items():
                host, tokens = self._host(whereabouts), list(itertools.islice(self._tokens, more))
                for token in tokens:
                    host.adopt(mirror := RemoteWorker(host, token))
                    self.leased.add(mirror)
                    into.append(mirror)
                host.warm = max(0, host.warm - more)
                lease = LeaseRequest(
                    tokens,
                    limits_of(options),
                    self._roster.slots_of(whereabouts),
                    taken[whereabouts] + more,
                    host_environment.changes(),
                    [name for name in PRELOADED if name in sys.modules],
                    POOL.modules.reloads,
                )
                host.tell("lease", lease)

    def _host(self, whereabouts: HostIdentity) -> HostConnection:
        host = self._hosts.get(whereabouts)
        if host is None or host.lost:
            name, gate = self._roster.name_of(whereabouts), self._roster.gate_of(whereabouts)
            host = HostConnection(name, whereabouts, gate, self._loop, self._access.dial)
            self._hosts[whereabouts] = host
        return host

    def _release(self, workers: Sequence[Worker]) -> dict[HostConnection, list[RemoteWorker]]:
        by_host: dict[HostConnection, list[RemoteWorker]] = {}
        with self._lock:
            self.used_at = time.monotonic()
            for mirror in cast(Sequence[RemoteWorker], workers):
                mirror.connection.mirrors.pop(mirror.token, None)
                mirror.release()
                if mirror in self.leased:
                    self.leased.remove(mirror)
                    by_host.setdefault(mirror.connection, []).append(mirror)
            if not self.leased:
                self._access.hold(())
        return by_host

    def give_back(self, workers: Sequence[Worker]) -> None:
        for host, mirrors in self._release(workers).items():
            host.warm += len(mirrors)
            host.tell("give_back", {mirror.token: mirror.stamps for mirror in mirrors})

    def kill(self, workers: Sequence[Worker], *, orphans: bool = False) -> None:
        answers = [
            host.pose("kill", [mirror.token for mirror in mirrors], orphans)
            for host, mirrors in self._release(workers).items()
        ]
        deadline = time.monotonic() + _KILLING
        for answer in answers:
            answer(deadline - time.monotonic())

    def wait(self, sources: Iterable[Any], timeout: float) -> list[Any]:
        waited: list[RemoteStream] = list(sources)
        mirrors, wakeup = {source.mirror for source in waited}, queue.SimpleQueue[None]()
        runs = [w for w in list(self._watched.values()) if w.has_any(mirrors)]
        for watching in runs:
            watching.tell_hosts()
        for mirror in mirrors:
            mirror.wakeup = wakeup
            mirror.catch_up()
        if timeout > 0 and not any(source.waiting for source in waited):
            with contextlib.suppress(queue.Empty):
                wakeup.get(timeout=timeout)
        # In this order, so that a message or a death never comes with an older page.
        ready = [source for source in waited if source.waiting]
        breaches = [watching.breach() for watching in runs]
        for mirror in mirrors:
            mirror.catch_up()
        for watching, breach in zip(runs, breaches, strict=True):
            watching.take_news(breach)
        return ready

    def watch(self, run: GuardedRun, hint: Callable[[str], None]) -> None:
        self._watched[run] = RemoteGuards(run, hint)

    def unwatch(self, run: GuardedRun) -> None:
        if watching := self._watched.pop(run, None):
            watching.end()

    def memory(self, host: Host | None) -> system.Memory:
        memory: system.Memory = cast(HostConnection, host).ask("memory", patience=patience())
        return memory

    def hosts_lacking(self, path: str, content: bytes) -> list[str]:
        self.slots()
        gates = {self._roster.gate_of(w): self._roster.name_of(w) for w in self._roster.hosts}
        return sorted(gates[gate] for gate in self._access.lacking(list(gates), path, content))

    def rendezvous(self, workers: Sequence[Worker], cleanup: contextlib.ExitStack) -> Rendezvous:
        hosts = [cast(HostConnection, worker.host) for worker in workers]
        addresses = [h.whereabouts.address if len(set(hosts)) > 1 else "127.0.0.1" for h in hosts]
        port = hosts[0].ask("port", addresses[0], patience=patience())
        return Rendezvous(port, addresses, [host.number for host in hosts])

    def worker_count(self) -> int:
        return len(self.leased) + sum(host.warm for host in self._live())

    def status(self) -> str:
        hosts, busy = self._live(), len(self.leased)
        return (
            f"{self._access.name}: {self.worker_count() - busy} warm, {busy} busy, on "
            f"{units.count(len(hosts), 'host')}; {units.size(self.bytes_sent())} sent"
        )

    def bytes_sent(self) -> int:
        return sum(host.link.sent for host in self._live())

    def _live(self) -> list[HostConnection]:
        return [host for host in list(self._hosts.values()) if not host.lost]

    def _require_open(self) -> None:
        if self._closed.is_set():
            raise NbparError("The run was stopped by nbpar.shutdown().")

    @property
    def usable(self) -> bool:
        return not self._closed.is_set() and not self._access.closed

    def close(self) -> None:
        """End every worker and agent. Runs in progress fail."""
        with interrupts.deferred(), self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._connected.remove(self)
            self.leased = set()
            for host in self._live():
                host.close("nbpar let go of the cluster.")
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._access.close()

    def disown(self) -> None:
        for host in self._live():
            host.disown()

    def _run_loop(self) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        loop.run_forever()
        for task in (left := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.gather(*left, asyncio.sleep(0), return_exceptions=True))
        loop.close()

    def _keep_house(self) -> None:
        while not self._closed.wait(_TICK):
            if self._access.closed:
                for host in self._live():
                    host.lose("The Dask client was closed, or lost its scheduler.")
            with contextlib.suppress(Exception):  # The next run reports what is wrong.
                self._follow_dask()
            with self._lock:
                idle = time.monotonic() - self.used_at > DEFAULTS.options.idle_timeout
                if (idle or self._access.closed) and not self.leased and not self._roster.waiting:
                    self.close()
                    if not POOL.is_running() and not self._connected:
                        SEGMENT_CACHE.clear()

    def _follow_dask(self) -> None:
        with self._lock:
            busy = [host.whereabouts for host in self._live() if host.mirrors]
            self._access.hold([a for host in busy for a in self._roster.hosts.get(host, ())])
        if busy:
            self._roster.update(self._hosts, strict=False)
