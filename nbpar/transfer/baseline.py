"""This module is the lost-write check. It notices writes that stay in a worker's copy of the data.

The baseline is taken in the worker, because an unchanged object can pickle differently after a trip.
It works within a time budget, so it can miss a write to large data.
"""

import sys
import time

from .mutations import BUDGET, INERT, MOST_BYTES, SIZED, Record, written_regions
from .objects.type_checks import is_code
from .payload import MappedSegment
from .receiver import Receiver
from .reducers import gpu_tensors


class Baseline:
    """This is a record of the watched variables as they arrived, to compare them with later."""

    def __init__(self, receiver: Receiver, budget: float = BUDGET) -> None:
        self._receiver = receiver
        self._budget = budget
        self._records: dict[int, Record] = {}
        deadline = time.perf_counter() + budget
        data = {
            at: value
            for at, (_, value, *_) in enumerate(receiver.watched)
            if type(value) not in INERT
            and (not is_code(value) or (isinstance(value, type) and id(value) in receiver.tokens))
        }
        self._lengths = {at: len(value) for at, value in data.items() if isinstance(value, SIZED)}
        kept = 0
        # Short containers come first, because they are the likely accumulators.
        for at in sorted(data, key=lambda at: self._lengths.get(at, 1000)):
            has_room = (now := time.perf_counter()) < deadline and kept < MOST_BYTES
            if has_room and id(data[at]) not in receiver.pinned:
                self._records[at] = Record(data[at], now + (deadline - now) / 2)
                kept += self._records[at].size

    def changed(self) -> tuple[set[str], set[str]]:
        """Return the labels of the objects that were changed, and of the names rebound."""
        mutated, rebound = set(), set()
        deadline = time.perf_counter() + 2 * self._budget
        for at, (label, value, home, name) in enumerate(self._receiver.watched):
            scope = home if home is None or isinstance(home, dict) else vars(home)
            # A global that starts as None is being set up once in each worker.
            if scope is not None and value is not None and scope.get(name) is not value:
                rebound.add(label)
            resized = at in self._lengths and len(value) != self._lengths[at]
            began = time.perf_counter()
            if resized or (at in self._records and self._records[at].differs(value, deadline)):
                mutated.add(label)
            if at in self._records and self._records[at].was_compared:
                deadline += time.perf_counter() - began  # The later variables keep their time.
        deadline = time.perf_counter() + self._budget
        watched = self._receiver.watched
        reordered = {watched[at].label for at, record in self._records.items() if record.reordered}
        for mapped in self._receiver.mapped:
            written = written_regions(mapped, deadline)
            mutated |= {x for x in written if x not in reordered or _sums_differ(mapped, x)}
        mutated |= gpu_tensors.written_labels(self._receiver.gpu_copies)
        return mutated & {binding.label for binding in self._receiver.watched}, rebound


def _sums_differ(mapped: MappedSegment, label: str) -> bool:
    """Return whether a variable's arrays have changed in more than the order of their items."""
    if (np := sys.modules.get("numpy")) is None:
        return False
    both = mapped.private, mapped.pristine
    return any(
        len({np.frombuffer(memory, "u1", size, at).sum() for memory in both}) > 1
        for owner, at, size in mapped.regions
        if owner == label
    )
