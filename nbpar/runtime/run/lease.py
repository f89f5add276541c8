"""A lease says where a run's workers come from, and where they go when it ends."""

from collections.abc import Sequence
from typing import Any

from nbpar.runtime.common.options import Options
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Worker
from nbpar.transfer.sender import Sender


class Lease:
    """Under this usual lease, warm workers come from a backend and go back to it afterwards."""

    #: What to call the worker in place of "worker 0".
    title: str | None = None
    #: Whether a new worker can take the place of one that died before it had any work.
    replaceable = True
    #: Whether the run may begin with fewer workers than it has leased.
    may_shrink = True
    #: Whether the workers may hold long containers and compiled functions for later runs.
    may_hold = True

    def __init__(self, backend: Backend = POOL, *, sockets: bool = False) -> None:
        """With ``sockets``, the task may bring sockets, as the arguments of a process may."""
        self.backend, self._sockets = backend, sockets

    def new_sender(self, task: Task, options: Options) -> Sender:
        sender = Sender(task.namespace, SEGMENT_CACHE, options.max_memory)
        sender.remote, sender.sockets = self.backend.remote, self._sockets
        sender.refer_to_pins()
        return sender

    def acquire(self, count: int, options: Options, into: list[Worker]) -> None:
        self.backend.lease(count, options, into)

    def define(self, task: Task, sender: Sender) -> None:
        """Pickle what these workers need for the task."""
        task.define(sender)

    def keep_warm(self, clean: list[Worker], sender: Sender, *, failed: bool) -> Sequence[Worker]:
        """Keep workers that ended the run cleanly, and return those kept. The rest are killed."""
        reusable = [worker for worker in clean if worker.is_clean]
        self.backend.give_back(reusable)
        return reusable


class KeptLease(Lease):
    """Under this lease, the workers hold `--keep` variables, so they stay leased between cells."""

    may_shrink = may_hold = False

    def __init__(self) -> None:
        super().__init__()
        #: The names that the workers keep, and those of them whose values they already have.
        self.names: set[str] = set()
        self.held: set[str] = set()
        #: The workers, while no run has them.
        self.workers: list[Worker] = []
        self._sent_names: set[str] = set()
        #: The classes that were sent must stay alive, or kept objects could not come back.
        self._classes: set[Any] = set()

    def acquire(self, count: int, options: Options, into: list[Worker]) -> None:
        into += self.workers
        self.workers, self.replaceable = [], not into
        if not into:
            super().acquire(count, options, into)

    def define(self, task: Task, sender: Sender) -> None:
        sender.provided |= self.held
        task.define(sender)
        # The code of kept objects reads globals that this cell may not mention.
        if variables := sender.variables((), self._sent_names):
            sender.define(variables)

    def keep_warm(self, clean: list[Worker], sender: Sender, *, failed: bool) -> Sequence[Worker]:
        if not failed:
            self.workers = clean
            self._sent_names |= sender.names_sent()
            self._classes.update(known for known in sender.known if isinstance(known, type))
        return self.workers

    def is_whole(self) -> bool:
        """Return whether there are workers, and all are still alive."""
        alive = (w in self.backend.leased and w.child.running() for w in self.workers)
        return bool(self.workers) and all(alive)

    def end(self) -> None:
        workers, self.workers = self.workers, []
        self.backend.kill(workers)
