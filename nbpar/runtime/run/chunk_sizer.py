"""This module decides how many items go in a chunk.

No one size suits all work. Small chunks spend their time on messages, and large ones leave workers
idle at the end or behind a slow item. So the size is measured. The first chunks hold one item.
After each, the size moves towards as many items as take 20 ms, and it shrinks again near the end.
A worker waits for about a millisecond between chunks, so in a long run they grow to 100 ms.
The kernel serves one worker at a time, so with dozens of workers they grow to 250 ms.

Some costs are paid once for a chunk of any length, and chunks grow until that *overhead* is a small
part of their time. The usual cause is an object that all the items hold, such as their parent,
which each chunk's pickle has in full. It shows when chunks of two lengths have nearly the same
number of bytes. So if sending takes long, a chunk of twice the length is tried.

The hole is a run of items that each hold the same object, but come from a generator that calls
other code. Each of those is pickled alone, because that code may change the object.
"""

from typing import NamedTuple

from nbpar import system
from nbpar.runtime.common.protocol import ChunkOutcome
from .feed import CHUNK_BYTES

#: A chunk aims at this share of a worker's time in the run, within these limits in seconds.
_SHARE_OF_RUN, _FEWEST_SECONDS, _MOST_SECONDS = 0.1, 0.02, 0.1
#: With many workers, the upper limit is this many seconds for each, up to a last limit.
_SECONDS_PER_WORKER, _MOST_FOR_MANY = 0.004, 0.25
#: A chunk is cut short once it has taken this many times as long as was aimed at.
_LIMIT_FACTOR = 5
#: A chunk is at most this many times as long as one that has been measured.
_GROWTH = 8
#: A chunk's work should be this many times its overhead, and near the end at least this many.
_OVERHEADS, _FEWEST_OVERHEADS = 20, 4
#: Fewer repeated bytes than this cost too little to matter.
_REPEATED_BYTES = 64 << 10
#: A longer chunk is tried if sending took this share of the work's time, and up to this length.
_SLOW_SENDING, _LONGEST_TRIAL = 0.25, 8
#: Two very large items are tried together only if each worker has room for this many of one.
_ROOM_FOR_TRIAL = 32


class ChunkCost(NamedTuple):
    """This is what the kernel spent on a chunk, both to send it and to take its results."""

    items: int
    nbytes: int
    #: So many of those bytes were in segments that an earlier chunk had filled.
    reused_bytes: int
    seconds: float


class ChunkSizer:
    """This learns from one run's chunks."""

    def __init__(self) -> None:
        self.time_limit = _LIMIT_FACTOR * _FEWEST_SECONDS
        self._size = self._smallest = 1
        self._item_bytes = self._worked_seconds = 0.0
        self._trial_size = 1
        #: By the number of binary digits in its length, the latest chunk of about that length.
        self._costs: dict[int, ChunkCost] = {}

    def size(self, share: int | None) -> int:
        """Return the next chunk's length. ``share`` is the items that are left for each worker."""
        size = max(self._trial_size, min(self._size, int(CHUNK_BYTES / (self._item_bytes + 1))))
        if share is None:
            return size
        # Chunks get smaller towards the end, so that the workers finish together.
        return min(size, max(1, share // 4, min(self._smallest, share)))

    def note_slow_item(self) -> None:
        self._size = self._trial_size = 1

    def note(
        self,
        cost: ChunkCost,
        outcome: ChunkOutcome,
        workers: int,
        *,
        warm: bool,
        share: int | None = None,
    ) -> None:
        """Take in a finished chunk. A worker is ``warm`` after its first, which pays for imports."""
        self._costs[cost.items.bit_length()] = cost
        repeated = self._repeated_bytes(cost)
        part = repeated / cost.nbytes if repeated and warm else 0.0
        in_worker = outcome.chunk_overhead + part * outcome.transfer_seconds
        # While the kernel pickles, it serves none of the other workers.
        overhead = in_worker + part * cost.seconds * workers
        rate = outcome.done / max(outcome.seconds - in_worker, 1e-6)
        # One slow item must not make the chunks longer, so no chunk counts for more than the most.
        self._worked_seconds += min(outcome.seconds, _MOST_SECONDS) / workers
        whole = self._worked_seconds + ((share or 0) / rate if warm else 0.0)
        most = min(max(_MOST_SECONDS, _SECONDS_PER_WORKER * workers), _MOST_FOR_MANY)
        aim = min(max(_FEWEST_SECONDS, _SHARE_OF_RUN * whole), most)
        ideal = int(rate * max(aim, _OVERHEADS * overhead))
        # Items of very different sizes can look like repeated bytes, so large chunks grow slowly.
        growth = 2 if cost.nbytes - cost.reused_bytes > CHUNK_BYTES else _GROWTH
        self._size = max(1, min(ideal, max(self._size, growth * outcome.done)))
        self._smallest = int(rate * _FEWEST_OVERHEADS * overhead)
        self.time_limit = max(self.time_limit, _LIMIT_FACTOR * aim, 2 * _OVERHEADS * overhead)
        self._item_bytes = max(self._item_bytes / 2, (cost.nbytes - repeated) / outcome.done)
        if repeated:  # The earlier estimate took the repeated bytes for an item's own.
            self._item_bytes = (cost.nbytes - repeated) / outcome.done
        self._trial_size = 2 * cost.items if self._is_worth_trial(cost, outcome, workers) else 1

    def _repeated_bytes(self, cost: ChunkCost) -> int:
        """Estimate the bytes that a chunk of any length has, from the nearest other length."""
        others = self._costs.keys() - {digits := cost.items.bit_length()}
        repeated = cost.reused_bytes
        if others:
            other = self._costs[min(others, key=lambda d: (abs(d - digits), d))]
            short, long = sorted((cost, other))
            if long.nbytes >= 0.9 * short.nbytes:  # If not, the items only differ in size.
                each = max(0, long.nbytes - short.nbytes) / (long.items - short.items)
                repeated = max(repeated, int(cost.nbytes - each * cost.items))
        return repeated if repeated >= max(_REPEATED_BYTES, cost.nbytes // 8) else 0

    def _is_worth_trial(self, cost: ChunkCost, outcome: ChunkOutcome, workers: int) -> bool:
        copied = cost.nbytes - cost.reused_bytes
        work = outcome.seconds - outcome.transfer_seconds
        is_slow = cost.seconds + outcome.transfer_seconds > _SLOW_SENDING * work
        is_longest = cost.items.bit_length() == max(self._costs)
        if not (
            is_slow and is_longest and cost.items < _LONGEST_TRIAL and copied >= _REPEATED_BYTES
        ):
            return False
        if 2 * copied <= CHUNK_BYTES:
            return True
        return cost.items == 1 and _ROOM_FOR_TRIAL * copied * workers < system.memory().spare
