"""This module lets a map go on with fewer workers when memory runs short.

That is done only if the user did not choose the number. Each time, half of the workers are stopped,
and the items that they had begun run again. The worker that grew most is kept, so an item that is
too large by itself soon fails, as the only one that is running.
"""

import time
from collections.abc import Sequence

from nbpar import units
from nbpar.errors import MemoryLimitError, NbparError
from nbpar.runtime.pool.guarded import MemoryBreach
from nbpar.runtime.pool.local import POOL
from .worker_handle import Phase, WorkerHandle

#: The longest wait for stopped workers to give their memory back.
_END_SECONDS = 2.0


class Shortage:
    """This holds the number of workers that a run may have, which only falls."""

    def __init__(self, size: int) -> None:
        self.size = self._announced = size
        #: Whether the work can be done by any number of workers, and the user chose none.
        self.may_shrink = False
        self._stopped: set[WorkerHandle] = set()
        self._shrunk_at = 0.0

    def stop_half(self, handles: Sequence[WorkerHandle], breach: MemoryBreach) -> bool:
        """Stop half of the workers, and return whether that was possible. Any thread may call this."""
        largest = breach.local_rank if breach.rank is None else breach.rank
        living = [h for h in handles if h.phase is not Phase.GONE and h not in self._stopped]
        if not self.may_shrink or len(living) < 2 or any(h.worker.host for h in living):
            return False
        living.sort(key=lambda handle: (handle.rank != largest, handle.phase is not Phase.BUSY))
        self._shrink_to(len(living) // 2)
        self._stopped.update(stopped := living[self.size :])
        POOL.kill_from_outside(handle.worker for handle in stopped)
        # If the guard looked again before they have ended, it would stop the rest too.
        deadline = time.monotonic() + _END_SECONDS
        while any(h.worker.child.running() for h in stopped) and time.monotonic() < deadline:
            time.sleep(0.002)
        return True

    def was_stopped(self, handle: WorkerHandle) -> bool:
        return handle in self._stopped

    def excuses(self, handle: WorkerHandle, error: NbparError) -> bool:
        """Return whether a worker was lost for want of memory that it had to share with others."""
        if not (self.may_shrink and isinstance(error, MemoryLimitError)) or handle.worker.host:
            return False
        if self.was_stopped(handle) or 0 < handle.sent_at < self._shrunk_at:
            return True
        if shared := self.size > 1:  # The system has killed it before the guard could act.
            self._shrink_to(self.size // 2)
        return shared

    def _shrink_to(self, size: int) -> None:
        self.size, self._shrunk_at = min(size, self.size), time.monotonic()

    def start_with(self, size: int) -> None:
        """Lower the number before the run begins. The caller tells the user why."""
        self.size = self._announced = size

    def news(self) -> str | None:
        """Return what to tell the user, once each time that the number has fallen."""
        before, self._announced = self._announced, self.size
        if before == self._announced:
            return None
        return (
            f"memory ran short with {before} workers, so the run goes on with "
            f"{units.count(self._announced, 'worker')}. Items that were stopped run again."
        )
