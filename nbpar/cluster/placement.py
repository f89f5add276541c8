"""Which hosts a cluster has, and which of them a run's workers go to."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping

from nbpar import units
from nbpar.errors import NbparError

from .dask_client import DaskClient, patience
from .dask_worker import HostIdentity
from .hosts import HostConnection

Connections = Mapping[HostIdentity, HostConnection]

#: Dask goes on listing a dead host's workers for a moment. A run passes over it for this long.
_DOUBT = 2.0


class HostPlacer:
    def __init__(self, access: DaskClient) -> None:
        self._access = access
        #: By host, its Dask workers' threads.
        self.hosts: dict[HostIdentity, dict[str, int]] = {}
        #: Whether a run is waiting for slots.
        self.waiting = False
        self._updated = 0.0

    def update(self, connections: Connections, *, strict: bool = True) -> None:
        before, began = list(connections.values()), time.monotonic()
        hosts = self._access.survey(strict=strict)
        for host in before:
            if host.gate not in hosts.get(host.whereabouts, ()):
                host.lose(f"Its Dask worker at {host.gate} left the cluster.")
        self.hosts, self._updated = hosts, began

    def is_fresh(self, connections: Connections) -> bool:
        """Whether it has been updated since a host was last lost."""
        return all(host.lost_at < self._updated for host in list(connections.values()))

    def await_slots(self, least: int, connections: Connections) -> int:
        began, self.waiting = time.monotonic(), True
        try:
            while True:
                self.update(connections)
                if (slots := sum(map(self.slots_of, self.hosts))) >= least:
                    return slots
                if (waited := time.monotonic() - began) > patience():
                    raise self._too_few(least, slots, waited, connections)
                time.sleep(0.1)
        finally:
            self.waiting = False

    def _too_few(
        self, least: int, slots: int, waited: float, connections: Connections
    ) -> NbparError:
        text = f"The cluster has no workers, after {waited:.0f} s of waiting."
        remedy = (
            "Add some with cluster.scale(n), and wait for them with client.wait_for_workers(n)."
        )
        if connections:
            remedy += "\n  An interrupt ends the workers of a LocalCluster that the notebook started: make it again."
        if slots:
            text = (
                f"{least} ranks must start together, but the cluster has {units.count(slots, 'status')} "
                f"(threads of Dask workers), after {waited:.0f} s of waiting. None was started."
            )
            remedy = f"Use --workers {slots} (workers={slots}), or add more with cluster.scale(n)."
        lost = [
            f"\n  The host {h.name} was lost. {h.why_lost}" for h in connections.values() if h.lost
        ]
        return NbparError(f"{text}{''.join(lost[-3:])}\n  {remedy}")

    def slots_of(self, host: HostIdentity) -> int:
        return sum(self.hosts.get(host, {}).values())

    def gate_of(self, host: HostIdentity) -> str:
        return min(self.hosts[host])

    def name_of(self, host: HostIdentity) -> str:
        namesakes = sum(other.name == host.name for other in self.hosts)
        return host.name if namesakes < 2 else f"{host.name} ({self.gate_of(host)})"

    def place(
        self, count: int, taken: Counter[HostIdentity], connections: Connections
    ) -> dict[HostIdentity, int]:
        """By host, how many workers to add to a run that has ``taken`` some slots already.

        As few hosts as will do, since each needs the data; the least busy ones, and of those the
        ones that are connected, since they may have it.
        """
        now, free = time.monotonic(), {}
        for host in self.hosts:
            known = connections.get(host)
            doubted = known is not None and known.lost and now - known.lost_at < _DOUBT
            if not (doubted and taken):
                slots, busy = self.slots_of(host), len(known.mirrors) if known else 0
                free[host] = (doubted, busy >= slots, known is None, -slots), slots - taken[host]
        places = {}
        for host in sorted(free, key=lambda host: free[host][0]):
            if (more := min(count, free[host][1])) > 0:
                places[host] = more
                count -= more
        if count and not taken and places:  # Slots have gone since they were counted.
            places[next(iter(places))] += count
        return places
