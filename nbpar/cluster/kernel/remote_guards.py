"""This module has the hosts' monitors guard a run, and brings their findings back to it."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, cast

from nbpar.errors import warn
from nbpar.runtime.common.options import Options
from nbpar.runtime.pool.guarded import Breach, GuardedRun
from .host_connection import HostConnection
from .remote_process import RemoteProcess
from .remote_worker import RemoteWorker

_numbers = itertools.count()


def limits_of(options: Options) -> Options:
    """Return the options that a host acts on."""
    names = ("threads", "seed", "max_memory", "max_procs")
    return Options(**{name: getattr(options, name) for name in names})


class RemoteGuards:
    """This applies one run's guards on its hosts. Other threads may call only `has_any`."""

    def __init__(self, run: GuardedRun, hint: Callable[[str], None]) -> None:
        self._run, self._hint, self._number = run, hint, next(_numbers)
        self._sent: dict[HostConnection, Any] = {}

    def _workers(self) -> list[RemoteWorker]:
        workers = cast(Iterable[RemoteWorker], self._run.workers_by_rank().values())
        return [worker for worker in workers if not worker.process.released]

    def has_any(self, processes: set[RemoteProcess]) -> bool:
        return any(worker.process in processes for worker in self._workers())

    def update_hosts(self) -> None:
        """Send each host the run's shared bytes and its ranks there, if they have changed."""
        ranks: dict[HostConnection, dict[int, Any]] = {host: {} for host in self._sent}
        for worker in self._workers():
            ranks.setdefault(worker.connection, {})[worker.token] = worker.rank, worker.title
        shared = self._run.shared_bytes()
        for host, by_token in ranks.items():
            if self._sent.get(host) != (shared, by_token):
                self._sent[host] = shared, by_token
                host.notify("watch", self._number, limits_of(self._run.options), shared, by_token)

    def breach(self) -> Breach | None:
        return next(filter(None, (host.breaches.get(self._number) for host in self._sent)), None)

    def deliver_findings(self, breach: Breach | None) -> None:
        run = self._run
        if breach:
            run.on_breach(breach)
        if used := sum(host.used.get(self._number, 0) for host in self._sent):
            run.note_memory(used + run.result_bytes())
        for host in self._sent:
            while host.incidents:
                warn(host.incidents.pop(0))
        for worker in self._workers():
            while worker.process.hints:
                self._hint(worker.process.hints.popleft())

    def end(self) -> None:
        for host in self._sent:
            host.end_run(self._number)
