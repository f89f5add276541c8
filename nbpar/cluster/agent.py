"""A notebook's stand-in on one host: a process with a pool and a monitor of its own.

It runs no user code. The guards act here, without waiting for the network.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbpar import system
from nbpar.errors import NbparError, add_note
from nbpar.runtime.common.options import DEFAULTS, Options
from nbpar.runtime.common.protocol import Kind, Message
from nbpar.runtime.monitor import guards
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.guarded import Breach, GuardedRun
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.sync import environment

from . import host_environment
from .host_protocol import LeaseRequest, WorkerUpdate
from .worker_relay import Uplink, WorkerRelay

#: Seconds between looks at the working workers' pages, and between samples for the dashboard.
_LOOK, _STATS = 0.05, 0.3


@dataclass(eq=False)
class _HostRun(GuardedRun):
    """This host's part of a run."""

    number: int
    options: Options
    #: This tells the kernel of a breach.
    report: Callable[[int, Breach], None]
    workers: dict[int, Worker] = field(default_factory=dict)
    shared: int = 0
    stopped: bool = False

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
    def __init__(self, channel: system.Channel) -> None:
        self._channel, self._uplink = channel, Uplink(channel)
        self._environment = dict(os.environ)
        self._wards: dict[int, WorkerRelay] = {}
        self._leases: dict[int, LeaseRequest] = {}
        self._shares: dict[int, _HostRun] = {}
        self._generation = 0
        self._stats_due = 0.0
        self._missing: set[str] = set()
        self._reserved: socket.socket | None = None
        self._handles: list[system.Handle] = []
        self._error: NbparError | None = None
        DEFAULTS.options = Options(
            idle_timeout=float("inf")
        )  # The notebook ends the agent instead.
        MONITOR.on_incident = lambda text: self._uplink.send("incident", text)

    def serve(self) -> None:
        due = 0.0
        while True:
            if system.wait([self._channel], due - time.monotonic() if self._shares else 60):
                frame, self._handles = self._channel.receive()
                data, self._error = pickle.loads(frame)
                kind, *parts = pickle.loads(data)
                getattr(self, f"on_{kind}")(*parts)
                self._handles = []
                del frame, data, parts
            if time.monotonic() >= due:
                due = time.monotonic() + _LOOK
                self._report_pages()

    def _report_pages(self) -> None:
        with self._uplink.lock:
            working = [ward for ward in list(self._wards.values()) if ward.is_working]
            if working:
                self._uplink.send(
                    "news", [WorkerUpdate(ward.token, ward.look()) for ward in working]
                )

    def _report_stats(self) -> None:
        """In the monitor's thread, as is the next."""
        if time.monotonic() >= self._stats_due and (sample := MONITOR.latest):
            self._stats_due = time.monotonic() + _STATS
            shares = list(self._shares.values())
            used = {share.number: guards.memory_of(share, sample) for share in shares}
            shared = sum(share.shared for share in shares)
            self._uplink.send("stats", MONITOR.host_stats(shared), used)

    def _report_breach(self, number: int, breach: Breach) -> None:
        with self._uplink.lock:
            self._report_pages()
            self._uplink.send("breach", number, breach)

    def on_lease(self, lease: LeaseRequest) -> None:
        environment.adopt(host_environment.changed(self._environment, lease.environment))
        if lease.generation != self._generation:
            self._generation = lease.generation
            POOL.outdate()
        POOL.notebook_modules = lease.imported
        workers: list[Worker] = []
        try:
            POOL.lease(len(lease.tokens), lease.limits, workers)
        except NbparError as error:
            self._uplink.send(
                "news", [WorkerUpdate(token, None, error=error) for token in lease.tokens]
            )
            return
        for token, worker in zip(lease.tokens, workers, strict=True):
            self._wards[token], self._leases[token] = (
                WorkerRelay(token, worker, self._uplink),
                lease,
            )

    def on_message(self, token: int, wire: Any) -> None:
        if (ward := self._wards.get(token)) is None:
            return
        if self._error:
            add_note(self._error, "The data was on its way to a host of the cluster.")
            self._uplink.send("news", [WorkerUpdate(token, None, error=self._error)])
            return
        message = Message.from_wire(wire, self._handles)
        ward.deliver(self._begin(message, token) if message.kind == Kind.BEGIN else message)

    def _begin(self, message: Message, token: int) -> Message:
        lease = self._leases[token]
        context, missing = host_environment.arriving(message.body.process_state, self._environment)
        if missing and missing not in self._missing:
            self._missing.add(missing)
            text = f"has no folder {missing}, so relative paths there start from {os.getcwd()}."
            self._uplink.send("hint", token, text)
        cpus = max(1, min(lease.slots, system.granted_cpus()) // lease.taken)
        limits = lease.limits
        begin = message.body._replace(
            process_state=context,
            threads=limits.threads or (cpus if limits.seed is None else 1),
            budget=POOL.budget_for(limits),
            kernel_pid=0,
        )
        return message._replace(body=begin)

    def on_fields(self, token: int, cancel: int, shown: int) -> None:
        if ward := self._wards.get(token):
            ward.worker.status.cancelled, ward.worker.status.displays_shown = cancel, shown

    def on_read(self, token: int, size: int) -> None:
        if ward := self._wards.get(token):
            ward.note_read(size)

    def on_watch(self, number: int, limits: Options, shared: int, ranks: dict[int, int]) -> None:
        """Also when a run's workers or data have changed."""
        share = self._shares.get(number) or _HostRun(number, limits, self._report_breach)
        workers = {rank: self._wards[t].worker for t, rank in ranks.items() if t in self._wards}
        for rank, worker in workers.items():
            if worker not in share.workers.values():
                worker.join_run(rank)
        share.workers, share.shared = workers, shared
        if number not in self._shares:
            self._shares[number] = share
            MONITOR.viewers[:] = [self._report_stats]
            MONITOR.watch(share)

    def on_unwatch(self, number: int) -> None:
        if share := self._shares.pop(number, None):
            MONITOR.unwatch(share)
        if not self._shares:
            MONITOR.viewers.clear()

    def _take(self, tokens: list[int]) -> list[WorkerRelay]:
        for token in tokens:
            self._leases.pop(token, None)
        return [self._wards.pop(token) for token in tokens if token in self._wards]

    def on_give_back(self, stamps: dict[int, dict[str, Any]]) -> None:
        wards = self._take(list(stamps))
        for ward in wards:
            ward.release()
            ward.worker.stamps = {**stamps[ward.token], **ward.worker.stamps}
        POOL.give_back([ward.worker for ward in wards])

    def on_end(self) -> None:
        raise EOFError

    def on_ask(self, number: int, question: str, *parts: Any) -> None:
        self._uplink.send("answer", number, getattr(self, f"answer_{question}")(*parts))

    def answer_kill(self, tokens: list[int], orphans: bool) -> None:
        wards = self._take(tokens)
        for ward in wards:  # first, because its thread may be waiting for it
            ward.worker.launcher.kill([ward.worker.child])
        for ward in wards:
            ward.release()
        POOL.kill([ward.worker for ward in wards], orphans=orphans)

    def answer_memory(self) -> system.Memory:
        return system.memory()

    def answer_port(self, address: str) -> int | NbparError:
        """Bound here and not listened on, so that no other program gets it before rank 0 does."""
        if self._reserved:
            self._reserved.close()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        reserved = self._reserved = socket.socket(family)
        if sharing := getattr(socket, "SO_REUSEPORT", 0):
            reserved.setsockopt(socket.SOL_SOCKET, sharing, 1)
        try:
            reserved.bind((address, 0))
        except OSError as error:
            return NbparError(
                f"Rank 0 cannot listen on {address}, its Dask worker's address: {error.strerror}."
            )
        port: int = reserved.getsockname()[1]
        if not sharing:
            reserved.close()
        return port


def main(channel: system.Channel, page: memoryview) -> None:
    try:
        with contextlib.suppress(EOFError):
            _Agent(channel).serve()
    finally:
        POOL.shutdown(final=True)
