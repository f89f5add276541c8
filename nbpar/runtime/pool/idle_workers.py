"""These functions look after workers that are waiting for a run. The caller has the pool's lock."""

from collections.abc import Sequence
from typing import Any

from nbpar import system
from nbpar.runtime.sync import staleness
from nbpar.transfer.held.offers import OFFERS
from .worker import Worker


def unfit(idle: Sequence[Worker], generation: int) -> list[Worker]:
    """Return the workers that have died, or have other code than the notebook."""
    children = [worker.child for worker in idle]
    outputs = [stream for child in children for stream in (child.stdout, child.stderr)]
    streams: list[Any] = [*outputs, *(child.channel for child in children)]
    ready = set(system.wait(streams, 0))
    for stream in ready.intersection(outputs):
        stream.read()  # A thread of an earlier run printed this, so it belongs to no cell.
    return [
        worker
        for worker in idle
        if worker.generation != generation
        or (worker.child.channel in ready if worker.greeted else not worker.child.running())
        or any(staleness.stamp(path) != stamp for path, stamp in worker.stamps.items())
    ]


def free_held_values(idle: Sequence[Worker]) -> None:
    """Have the workers drop the values that the notebook no longer needs them to hold."""
    if holding := [worker for worker in idle if worker.held]:
        wanted = OFFERS.for_idle_workers()
        for worker in (worker for worker in holding if worker.held - wanted):
            worker.held &= wanted
            worker.notify()
