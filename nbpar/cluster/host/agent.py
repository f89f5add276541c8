"""The agent is the process that acts for one kernel on one host, with its own pool and monitor.

It runs no user code. The guards act here, without waiting for the network.
"""

import contextlib
import os
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbpar import system
from nbpar.cluster import host_environment
from nbpar.cluster.host_protocol import LeaseRequest, WorkerUpdate
from nbpar.errors import NbparError, add_note
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.common.protocol import Kind, Message
from nbpar.runtime.monitor import guards
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.guarded import Breach, GuardedRun
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.sync import environment
from nbpar.system import ports
from .worker_relay import KernelChannel, WorkerRelay

#: These are the seconds between reports of the status pages, and of the dashboard's figures.
_PAGE_INTERVAL, _STATS_INTERVAL = 0.05, 0.3


@dataclass(eq=False)
class _HostRun(GuardedRun):
    """This is this host's part of a run."""

    number: int
    options: Options
    #: This tells the kernel of a breach.
    report: Callable[[int, Breach], None]
    workers: dict[int, Worker] = field(default_factory=dict)
    shared: int = 0
    stopped: bool = False

    def update(self, workers: dict[int, Worker], shared: int) -> None:
        for rank, worker in workers.items():
            if worker not in self.workers.values():
                worker.join_run(rank)
        self.workers, self.shared = workers, shared

    def workers_by_rank(self) -> dict[int, Worker]:
        return self.workers

    def shared_bytes(self) -> int:
        return self.shared

    def on_breach(self, breach: Breach) -> None:
        if self.workers and not self.stopped:
            self.stopped = True
            self.report(self.number, breach)
            POOL.kill_from_outside(self.workers.values())


class _Agent:
    """This is the agent's loop. ``on_*`` methods handle packets, and ``answer_*`` questions."""

    def __init__(self, channel: system.Channel) -> None:
        self._channel, self._kernel = channel, KernelChannel(channel)
        self._environment = dict(os.environ)
        self._relays: dict[int, WorkerRelay] = {}
        self._leases: dict[int, LeaseRequest] = {}
        self._runs: dict[int, _HostRun] = {}
        self._generation = 0
        self._stats_due = 0.0
        self._missing_folders: set[str] = set()
        self._reservation = contextlib.ExitStack()
        #: These came with the current packet: its segments, or why there was no room for them.
        self._handles: list[system.Handle] = []
        self._error: NbparError | None = None
        DEFAULTS.options = Options(idle_timeout=float("inf"))  # The kernel ends an idle agent.
        MONITOR.on_incident = lambda text: self._kernel.send("incident", text)

    def serve(self) -> None:
        due = 0.0
        while True:
            if system.wait([self._channel], due - time.monotonic() if self._runs else 60):
                frame, self._handles = self._channel.receive()
                data, self._error = pickle.loads(frame)
                kind, *parts = pickle.loads(data)
                getattr(self, f"on_{kind}")(*parts)
                self._handles = []
                del frame, data, parts
            if time.monotonic() >= due:
                due = time.monotonic() + _PAGE_INTERVAL
                self._report_pages()

    def _report_pages(self) -> None:
        with self._kernel.lock:
            working = [relay for relay in list(self._relays.values()) if relay.is_working]
            if updates := [WorkerUpdate(relay.token, relay.snapshot()) for relay in working]:
                self._kernel.send("updates", updates)

    def _report_stats(self) -> None:
        """Send the dashboard's figures. The monitor's thread calls this and `_report_breach`."""
        if time.monotonic() >= self._stats_due and (sample := MONITOR.latest):
            self._stats_due = time.monotonic() + _STATS_INTERVAL
            runs = list(self._runs.values())
            used = {run.number: guards.memory_of(run, sample) for run in runs}
            shared = sum(run.shared for run in runs)
            self._kernel.send("stats", MONITOR.host_stats(shared), used)

    def _report_breach(self, number: int, breach: Breach) -> None:
        with self._kernel.lock:
            self._report_pages()
            self._kernel.send("breach", number, breach)

    def on_lease(self, lease: LeaseRequest) -> None:
        environment.adopt(host_environment.apply(self._environment, lease.environment))
        if lease.generation != self._generation:
            self._generation = lease.generation
            POOL.outdate()
        POOL.notebook_modules = lease.imported
        workers: list[Worker] = []
        try:
            POOL.lease(len(lease.tokens), lease.limits, workers, threads=_threads_for(lease))
        except NbparError as error:
            self._kernel.send("updates", [WorkerUpdate(t, error=error) for t in lease.tokens])
            return
        for token, worker in zip(lease.tokens, workers, strict=True):
            self._relays[token] = WorkerRelay(token, worker, self._kernel)
            self._leases[token] = lease

    def on_message(self, token: int, wire: Any) -> None:
        if (relay := self._relays.get(token)) is None:
            return
        if self._error:
            add_note(self._error, "The data was on its way to a host of the cluster.")
            self._kernel.send("updates", [WorkerUpdate(token, error=self._error)])
            return
        message = Message.from_wire(wire, self._handles)
        relay.deliver(self._adapt_begin(message, token) if message.kind == Kind.BEGIN else message)

    def _adapt_begin(self, message: Message, token: int) -> Message:
        """Return a BEGIN message with this host's environment, threads and process budget."""
        lease, begin = self._leases[token], message.body
        state, missing = host_environment.import_state(begin.process_state, self._environment)
        if missing and missing not in self._missing_folders:
            self._missing_folders.add(missing)
            text = f"has no folder {missing}, so relative paths there start from {os.getcwd()}."
            self._kernel.send("hint", token, text)
        threads, budget = _threads_for(lease), POOL.budget_for(lease.limits)
        begin = begin._replace(process_state=state, threads=threads, budget=budget, kernel_pid=0)
        return message._replace(body=begin)

    def on_status(self, token: int, cancel: int, shown: int) -> None:
        if relay := self._relays.get(token):
            relay.worker.status.cancelled, relay.worker.status.displays_shown = cancel, shown

    def on_read(self, token: int, size: int) -> None:
        if relay := self._relays.get(token):
            relay.mark_read(size)

    def on_watch(self, number: int, limits: Options, shared: int, ranks: dict[int, Any]) -> None:
        """Start to guard a run, or take note that its workers or its data have changed."""
        run = self._runs.get(number) or _HostRun(number, limits, self._report_breach)
        here = {name: self._relays[t].worker for t, name in ranks.items() if t in self._relays}
        run.update({rank: worker for (rank, _), worker in here.items()}, shared)
        for (_, title), worker in here.items():
            worker.title = title
        if number not in self._runs:
            self._runs[number] = run
            MONITOR.viewers[:] = [self._report_stats]
            MONITOR.watch(run)

    def on_unwatch(self, number: int) -> None:
        if run := self._runs.pop(number, None):
            MONITOR.unwatch(run)
        if not self._runs:
            MONITOR.viewers.clear()

    def _remove(self, tokens: list[int]) -> list[WorkerRelay]:
        for token in tokens:
            self._leases.pop(token, None)
        return [self._relays.pop(token) for token in tokens if token in self._relays]

    def on_give_back(self, stamps: dict[int, dict[str, Any]]) -> None:
        relays = self._remove(list(stamps))
        for relay in relays:
            relay.release()
            relay.worker.stamps = {**stamps[relay.token], **relay.worker.stamps}
        POOL.give_back([relay.worker for relay in relays])

    def on_end(self) -> None:
        raise EOFError

    def on_ask(self, number: int, question: str, *parts: Any) -> None:
        self._kernel.send("answer", number, getattr(self, f"answer_{question}")(*parts))

    def answer_kill(self, tokens: list[int], orphans: bool) -> None:
        relays = self._remove(tokens)
        for relay in relays:  # End first, because a relay's thread may be waiting for its worker.
            relay.worker.launcher.end([relay.worker.child])
        for relay in relays:
            relay.release()
        POOL.kill([relay.worker for relay in relays], orphans=orphans)

    def answer_memory(self) -> system.Memory:
        return system.memory()

    def answer_port(self, address: str) -> int | NbparError:
        """Reserve a port for rank 0, in place of the last run's."""
        self._reservation.close()
        try:
            return ports.reserve(address, self._reservation)
        except OSError as error:
            text = f"Rank 0 cannot listen on {address}, its Dask worker's address"
            return NbparError(f"{text}: {error.strerror}.")


def _threads_for(lease: LeaseRequest) -> int:
    cpus = max(1, min(lease.slots, system.granted_cpus()) // lease.taken)
    return lease.limits.threads or (cpus if lease.limits.seed is None else 1)


def main(channel: system.Channel, page: memoryview) -> None:
    try:
        with contextlib.suppress(EOFError):
            _Agent(channel).serve()
    finally:
        POOL.shutdown(final=True)
