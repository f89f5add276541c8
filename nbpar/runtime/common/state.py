"""This module holds all that a run can leave behind in the process that runs it.

Code that needs to remember something in a worker keeps it here, and not in a global of its own
module. `STATE.run` is replaced as a whole when a run begins and when it ends, so nothing in it can
reach the next run. The other fields of `STATE` outlive a run on purpose.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterator, Set
from dataclasses import dataclass, field
from typing import Any

from nbpar.transfer.worker_globals import WorkerGlobals
from .protocol import Kind, Message, RankInfo, ShardChecksums


@dataclass(eq=False)
class RunState:
    """This is what lasts for one run."""

    #: The last entry is the current one. This is not a ContextVar, because threads that the user's
    #: code starts have the same rank.
    ranks: list[RankInfo] = field(default_factory=lambda: [RankInfo()])
    #: The notebook's variables in a worker. It is None in the kernel, and between runs.
    globals: WorkerGlobals | None = None
    #: The `ProcessState` that the kernel sent. This worker's own workers need parts of it.
    process_state: Any = None
    #: Whether the run has changed the worker in a way that cannot be undone.
    has_changed_worker: bool = False
    #: The index after the current chunk's last item. A dataset may prepare its items up to there.
    chunk_end: int = 0
    #: By an input's position, the index of the first of its rows that came with the chunk, and those.
    rows: dict[int, tuple[int, Any]] = field(default_factory=dict)
    #: These are called, once each, before the current item counts as finished.
    after_item: list[Callable[[], object]] = field(default_factory=list)
    #: This is offered each display, log and warning, and returns True to keep it from the kernel.
    output_filter: Callable[[Kind, Any], bool] | None = None
    #: Where nbpar has started the random generators, these are the names of those that follow the
    #: notebook's seeds. A run inside this one follows the same ones.
    seeded_generators: Collection[str] | None = None
    shard_checksums: ShardChecksums = field(default_factory=dict)
    #: This unwinds when the run ends.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    #: This stands for the run in longer-lived records, which must not keep its data alive.
    marker: object = field(default_factory=object)


@dataclass(eq=False)
class KeptState:
    """This is what `--keep` holds in a worker for later cells."""

    values: dict[str, Any] = field(default_factory=dict)
    #: The globals that the values' code reads, and the notebook's classes that the values use.
    globals: dict[str, Any] = field(default_factory=dict)
    classes: set[type] = field(default_factory=set)


@dataclass(eq=False)
class WorkerState:
    """This is the state of the current run, and the few things that a worker holds between runs."""

    run: RunState = field(default_factory=RunState)
    kept: KeptState = field(default_factory=KeptState)
    #: The `torch.distributed` group that this worker is in. A kept model needs it in later cells.
    process_group: Any = None
    #: By token, each `per_worker` factory's digest, the last run to check it, and its handle.
    open_handles: dict[str, tuple[bytes | None, object, Any]] = field(default_factory=dict)
    #: While this process has workers of its own, this ends them.
    end_own_workers: Callable[[], None] | None = None
    #: This sends a display, log or warning to the kernel.
    send_output: Callable[[Kind, Any], None] = lambda kind, body: None
    #: This sends the kernel a request, and returns its answer. With no kernel it returns None.
    ask_kernel: Callable[[tuple[Any, ...]], Message | None] = lambda request: None
    #: Whether this process is a child that the user's code forked from a worker.
    is_forked_child: bool = False
    #: The seconds that this worker's main thread has spent on imports, in all its runs.
    import_seconds: float = 0.0

    def end_run(self, held_classes: Set[type]) -> None:
        """Undo what the run set up, and forget all of its state, but for the classes still in use."""
        self.run.cleanup.close()
        if self.run.globals:
            self.run.globals.receiver.close(self.kept.classes | held_classes)
        self.run = RunState()

    @property
    def rank(self) -> RankInfo:
        return self.run.ranks[-1]

    @contextlib.contextmanager
    def acting_as(self, rank: RankInfo) -> Iterator[None]:
        """Have the code in the block see ``rank`` as its own."""
        (ranks := self.run.ranks).append(rank)
        try:
            yield
        finally:
            ranks.remove(rank)

    def own_key(self) -> int:
        """Return this process's `process_key`."""
        return process_key(self.rank.host, os.getpid())


def process_key(host: int, pid: int) -> int:
    """Return a number that tells a process from all others in its run, even across hosts."""
    return host << 32 | pid


STATE = WorkerState()
