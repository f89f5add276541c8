"""This is the backend that leases workers on the hosts of a Dask cluster."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import queue
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

from nbpar import system, units
from nbpar.cluster import host_environment
from nbpar.cluster.host_protocol import HostIdentity, LeaseRequest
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
from .dask_client import DaskClient
from .host_connection import HostConnection
from .placement import HostPlacer
from .remote_guards import RemoteGuards, limits_of
from .remote_process import RemoteStream
from .remote_worker import RemoteWorker

#: These are the seconds between checks of Dask, and the longest wait for a kill to be confirmed.
_UPKEEP_INTERVAL, _KILL_TIMEOUT = 0.5, 1.0


class Cluster(Backend):
    """This gets workers from a Dask cluster. It has one thread for links, and one for upkeep."""

    remote = True

    def __init__(self, on: Any, connected: list[Cluster]) -> None:
        self.on, self._connected = on, connected
        self.leased = set()
        self._dask = DaskClient(on)
        self.placer = HostPlacer(self._dask)
        self._watched: dict[GuardedRun, RemoteGuards] = {}
        self._tokens = itertools.count()
        # The lock is reentrant, because the collector may close an abandoned imap at any point.
        self._lock = threading.RLock()
        self._closed = threading.Event()
        self.used_at = time.monotonic()
        # The client's own loop would stop with the client, and leave the comms open.
        self._loop = asyncio.SelectorEventLoop()
        for job, name in ((self._run_loop, "nbpar-links"), (self._upkeep, "nbpar-upkeep")):
            threading.Thread(target=job, name=name, daemon=True).start()

    def size_for(self, wanted: int, fewest: int, options: Options) -> int:
        return min(wanted, self.placer.wait_for_slots(fewest))

    def lease(self, count: int, options: Options, into: list[Worker]) -> None:
        if into:
            self._add(count, options, into)
        while not into:
            if not (self.placer.hosts and self.placer.is_fresh()):
                self.placer.wait_for_slots(1)
            self._add(count, options, into)

    def _add(self, count: int, options: Options, into: list[Worker]) -> None:
        if self._closed.is_set():
            raise NbparError("The run was stopped by nbpar.shutdown().")
        with interrupts.deferred(), self._lock:
            taken = Counter(worker.connection.identity for worker in _as_remote(into))
            places = self.placer.place(count, taken)
            if places and any(POOL.modules.reloaded()):
                POOL.outdate()  # The local pool will not be told of this reload again.
            for identity, more in places.items():
                host, tokens = self._connect(identity), list(itertools.islice(self._tokens, more))
                for token in tokens:
                    self.leased.add(worker := RemoteWorker(host, token))
                    into.append(worker)
                host.warm = max(0, host.warm - more)
                lease = LeaseRequest(
                    tokens,
                    limits_of(options),
                    self.placer.slots_of(identity),
                    taken[identity] + more,
                    host_environment.changes(),
                    [name for name in PRELOADED if name in sys.modules],
                    POOL.modules.reloads,
                )
                host.notify("lease", lease)

    def _connect(self, identity: HostIdentity) -> HostConnection:
        host = self.placer.connections.get(identity)
        if host is None or host.lost:
            name, via = self.placer.name_of(identity), self.placer.address_of(identity)
            host = HostConnection(name, identity, via, self._loop, self._dask)
            self.placer.connections[identity] = host
        return host

    def _release(self, workers: Sequence[Worker]) -> dict[HostConnection, list[RemoteWorker]]:
        by_host: dict[HostConnection, list[RemoteWorker]] = {}
        with self._lock:
            self.used_at = time.monotonic()
            for worker in _as_remote(workers):
                worker.connection.processes.pop(worker.token, None)
                worker.process.release()
                if worker in self.leased:
                    self.leased.remove(worker)
                    by_host.setdefault(worker.connection, []).append(worker)
            if not self.leased:
                self._dask.hold(())
        return by_host

    def give_back(self, workers: Sequence[Worker]) -> None:
        for host, leased in self._release(workers).items():
            host.warm += len(leased)
            host.notify("give_back", {worker.token: worker.stamps for worker in leased})

    def kill(self, workers: Sequence[Worker], *, orphans: bool = False) -> None:
        by_host = self._release(workers).items()
        answers = [h.start_asking("kill", [w.token for w in ws], orphans) for h, ws in by_host]
        deadline = time.monotonic() + _KILL_TIMEOUT
        for answer in answers:
            answer(deadline - time.monotonic())

    def waiter(self, sources: Sequence[Any]) -> Callable[[float], list[Any]]:
        return functools.partial(self._wait, sources)

    def _wait(self, waited: Sequence[RemoteStream], timeout: float) -> list[Any]:
        processes, wakeup = {source.process for source in waited}, queue.SimpleQueue[None]()
        runs = [guards for guards in list(self._watched.values()) if guards.has_any(processes)]
        for guards in runs:
            guards.update_hosts()
        for process in processes:
            process.wakeup = wakeup
            process.sync_status()
        if timeout > 0 and not any(source.waiting for source in waited):
            with contextlib.suppress(queue.Empty):
                wakeup.get(timeout=timeout)
        # The pages are copied last, so that a message or a breach never comes with an older page.
        ready = [source for source in waited if source.waiting]
        breaches = [guards.breach() for guards in runs]
        for process in processes:
            process.sync_status()
        for guards, breach in zip(runs, breaches, strict=True):
            guards.deliver_findings(breach)
        return ready

    def watch(self, run: GuardedRun, hint: Callable[[str], None]) -> None:
        self._watched[run] = RemoteGuards(run, hint)

    def unwatch(self, run: GuardedRun) -> None:
        if guards := self._watched.pop(run, None):
            guards.end()

    def memory(self, host: Host | None) -> system.Memory:
        return cast(system.Memory, cast(HostConnection, host).ask("memory"))

    def hosts_lacking(self, path: str, content: bytes) -> list[str]:
        self.placer.wait_for_slots(1)
        names = {self.placer.address_of(h): self.placer.name_of(h) for h in self.placer.hosts}
        return sorted(names[via] for via in self._dask.lacking(list(names), path, content))

    def rendezvous(self, workers: Sequence[Worker], cleanup: contextlib.ExitStack) -> Rendezvous:
        hosts = [worker.connection for worker in _as_remote(workers)]
        addresses = [h.identity.address if len(set(hosts)) > 1 else "127.0.0.1" for h in hosts]
        port = hosts[0].ask("port", addresses[0])
        return Rendezvous(port, addresses, [host.number for host in hosts])

    def worker_count(self) -> int:
        return len(self.leased) + sum(host.warm for host in self.live_hosts())

    def status(self) -> str:
        hosts, busy = self.live_hosts(), len(self.leased)
        return (
            f"{self._dask.name}: {self.worker_count() - busy} warm, {busy} busy, on "
            f"{units.count(len(hosts), 'host')}; {units.size(self.bytes_sent())} sent"
        )

    def bytes_sent(self) -> int:
        return sum(host.link.bytes_sent for host in self.live_hosts())

    def live_hosts(self) -> list[HostConnection]:
        return [host for host in list(self.placer.connections.values()) if not host.lost]

    @property
    def usable(self) -> bool:
        return not self._closed.is_set() and not self._dask.closed

    def close(self) -> None:
        """End every worker and agent. Runs in progress fail."""
        with interrupts.deferred(), self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            self._connected.remove(self)
            self.leased = set()
            for host in self.live_hosts():
                host.close("nbpar let go of the cluster.")
            self._loop.call_soon_threadsafe(self._loop.stop)
        self._dask.close()

    def _run_loop(self) -> None:
        loop = self._loop
        asyncio.set_event_loop(loop)
        loop.run_forever()
        for task in (left := asyncio.all_tasks(loop)):
            task.cancel()
        loop.run_until_complete(asyncio.gather(*left, asyncio.sleep(0), return_exceptions=True))
        loop.close()

    def _upkeep(self) -> None:
        """Keep up with Dask's workers, and close when idle or when the client has closed."""
        while not self._closed.wait(_UPKEEP_INTERVAL):
            if self._dask.closed:
                for host in self.live_hosts():
                    host.mark_lost("The Dask client was closed, or lost its scheduler.")
            with contextlib.suppress(Exception):  # The next run reports what is wrong.
                self._follow_dask()
            with self._lock:
                idle = time.monotonic() - self.used_at > DEFAULTS.options.idle_timeout
                if (idle or self._dask.closed) and not (self.leased or self.placer.run_is_waiting):
                    self.close()
                    if not POOL.is_running() and not self._connected:
                        SEGMENT_CACHE.clear()

    def _follow_dask(self) -> None:
        """Hold the Dask workers of the hosts in use, and notice those that have left."""
        with self._lock:
            busy = [host.identity for host in self.live_hosts() if host.processes]
            self._dask.hold([a for host in busy for a in self.placer.hosts.get(host, ())])
        if busy:
            self.placer.update(strict=False)


def _as_remote(workers: Sequence[Worker]) -> Sequence[RemoteWorker]:
    return cast(Sequence[RemoteWorker], workers)
