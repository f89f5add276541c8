"""Keeps the hosts' monitors told of a run, and brings their findings back to it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast

from nbpar.errors import warn
from nbpar.runtime.common.options import Options
from nbpar.runtime.pool.guarded import Breach, GuardedRun

from .hosts import HostConnection
from .remote_worker import RemoteWorker

_numbers = itertools.count()


def limits_of(options: Options) -> Options:
    """The options that a host acts on."""
    names = ("threads", "seed", "max_memory", "max_procs")
    return Options(**{name: getattr(options, name) for name in names})


class RemoteGuards:
    """Used by the run's own thread, apart from `has_any`."""

    def __init__(self, run: GuardedRun, hint: Callable[[str], None]) -> None:
        self._run, self._hint, self._number = run, hint, next(_numbers)
        self._told: dict[HostConnection, Any] = {}

    def _mirrors(self) -> list[RemoteWorker]:
        workers = cast(Iterable[RemoteWorker], self._run.workers_by_rank().values())
        return [worker for worker in workers if not worker.released]

    def has_any(self, mirrors: set[RemoteWorker]) -> bool:
        return not mirrors.isdisjoint(self._mirrors())

    def tell_hosts(self) -> None:
        ranks: dict[HostConnection, dict[int, int | None]] = {host: {} for host in self._told}
        for mirror in self._mirrors():
            ranks.setdefault(mirror.connection, {})[mirror.token] = mirror.rank
        shared = self._run.shared_bytes()
        for host, seated in ranks.items():
            if self._told.get(host) != (shared, seated):
                self._told[host] = shared, seated
                host.tell("watch", self._number, limits_of(self._run.options), shared, seated)

    def breach(self) -> Breach | None:
        return next(filter(None, (host.breaches.get(self._number) for host in self._told)), None)

    def take_news(self, breach: Breach | None) -> None:
        run = self._run
        if breach:
            run.on_breach(breach)
        if used := sum(host.used.get(self._number, 0) for host in self._told):
            run.note_memory(used + run.result_bytes())
        for host in self._told:
            while host.incidents:
                warn(host.incidents.pop(0))
        for mirror in self._mirrors():
            while mirror.hints:
                self._hint(mirror.hints.popleft())

    def end(self) -> None:
        for host in self._told:
            host.end_run(self._number)
