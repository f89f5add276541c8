"""This module tracks a cluster's hosts, and chooses the ones that a run's workers go to."""

import time
from collections import Counter

from nbpar import units
from nbpar.cluster.host_protocol import HostIdentity
from nbpar.errors import NbparError
from .dask_client import DaskClient, cluster_timeout
from .host_connection import HostConnection

#: Dask goes on listing a dead host's workers for a moment. A run avoids it for this long.
_AVOID_LOST = 2.0
_ADD_WORKERS = "Add some with cluster.scale(n), and wait for them with client.wait_for_workers(n)."


class HostPlacer:
    """This lists a cluster's hosts. Each thread of a Dask worker is a slot for one worker."""

    def __init__(self, dask: DaskClient) -> None:
        self._dask = dask
        self.connections: dict[HostIdentity, HostConnection] = {}
        #: This has each host's Dask workers, by address, with their numbers of threads.
        self.hosts: dict[HostIdentity, dict[str, int]] = {}
        self.run_is_waiting = False
        self._updated = 0.0

    def update(self, *, strict: bool = True) -> None:
        before, began = list(self.connections.values()), time.monotonic()
        hosts = self._dask.list_hosts(strict=strict)
        for host in before:
            if host.via not in hosts.get(host.identity, ()):
                host.mark_lost(f"Its Dask worker at {host.via} left the cluster.")
        self.hosts, self._updated = hosts, began

    def is_fresh(self) -> bool:
        """Return whether the hosts have been updated since a host was last lost."""
        return all(host.lost_at < self._updated for host in list(self.connections.values()))

    def wait_for_slots(self, least: int) -> int:
        began, self.run_is_waiting = time.monotonic(), True
        try:
            while True:
                self.update()
                if (slots := sum(map(self.slots_of, self.hosts))) >= least:
                    return slots
                if (waited := time.monotonic() - began) > cluster_timeout():
                    raise self._too_few(least, slots, waited)
                time.sleep(0.1)
        finally:
            self.run_is_waiting = False

    def _too_few(self, least: int, slots: int, waited: float) -> NbparError:
        text = f"The cluster has no workers, after {waited:.0f} s of waiting."
        remedy = _ADD_WORKERS
        if self.connections:
            remedy += "\n  An interrupt ends the workers of a LocalCluster that the notebook started: make it again."
        if slots:
            text = (
                f"{least} ranks must start together, but the cluster has {units.count(slots, 'slot')} "
                f"(threads of Dask workers), after {waited:.0f} s of waiting. None was started."
            )
            remedy = f"Use --workers {slots} (workers={slots}), or add more with cluster.scale(n)."
        lost = [host for host in self.connections.values() if host.lost]
        text += "".join(f"\n  The host {host.name} was lost. {host.why_lost}" for host in lost[-3:])
        return NbparError(f"{text}\n  {remedy}")

    def slots_of(self, host: HostIdentity) -> int:
        return sum(self.hosts.get(host, {}).values())

    def address_of(self, host: HostIdentity) -> str:
        return min(self.hosts[host])

    def name_of(self, host: HostIdentity) -> str:
        namesakes = sum(other.name == host.name for other in self.hosts)
        return host.name if namesakes < 2 else f"{host.name} ({self.address_of(host)})"

    def place(self, count: int, taken: Counter[HostIdentity]) -> dict[HostIdentity, int]:
        """Return how many workers to add on each host, for a run that has ``taken`` some slots.

        Use as few hosts as possible, since each needs the data. Prefer those with free slots, and
        then those that are connected, since they may have the data already.
        """
        now, free = time.monotonic(), {}
        for host in self.hosts:
            known = self.connections.get(host)
            just_lost = known is not None and known.lost and now - known.lost_at < _AVOID_LOST
            if not (just_lost and taken):
                slots, busy = self.slots_of(host), len(known.processes) if known else 0
                free[host] = (just_lost, busy >= slots, known is None, -slots), slots - taken[host]
        places = {}
        for host in sorted(free, key=lambda host: free[host][0]):
            if (more := min(count, free[host][1])) > 0:
                places[host] = more
                count -= more
        if count and not taken and places:  # Slots have gone since they were counted.
            places[next(iter(places))] += count
        return places
