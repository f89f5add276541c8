"""All that a run can leave behind in the process that runs it.

Code that needs to remember something in a worker keeps it here, and never in a global of its own
module. `STATE.run` is replaced as a whole when a run ends, so nothing in it can reach the next
run. The other fields of `STATE` outlive a run on purpose, because the user asked for that.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class RankInfo(NamedTuple):
    """Where the running code stands among the workers of its run."""

    rank: int = 0
    world_size: int = 1
    #: The number of workers in the run. A mapped function has siblings, but is a world of one.
    siblings: int = 1
    #: On a cluster, the number of this worker's host. The kernel's machine is 0.
    host: int = 0


@dataclass(eq=False)
class RunState:
    """What lasts for one run."""

    #: This is not a ContextVar, because threads that the user's code starts have the same rank.
    rank: RankInfo = field(default_factory=RankInfo)
    #: The notebook's variables in a worker. It is None in the kernel.
    globals: Any = None
    #: These are called, once each, before the current item counts as finished.
    after_item: list[Callable[[], object]] = field(default_factory=list)
    #: Each is offered every display, log and warning, and returns True to keep it from the kernel.
    output_filters: list[Callable[[Any, Any], bool]] = field(default_factory=list)
    #: By file and line, a checksum of what each of the first `shard` calls was given.
    shard_checksums: dict[tuple[str, int], list[int]] = field(default_factory=dict)
    #: The tokens of the `per_worker` handles that this run has found to be up to date.
    checked_handles: set[str] = field(default_factory=set)
    #: This unwinds when the run ends.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)


@dataclass(eq=False)
class Kept:
    """What `--keep` holds in a worker for later cells."""

    values: dict[str, Any] = field(default_factory=dict)
    #: The globals that the values' code reads, and the notebook's classes that the values use.
    globals: dict[str, Any] = field(default_factory=dict)
    classes: set[type] = field(default_factory=set)


@dataclass(eq=False)
class WorkerState:
    """The state of the current run, and the few things that a worker holds between runs."""

    run: RunState = field(default_factory=RunState)
    kept: Kept = field(default_factory=Kept)
    #: The `torch.distributed` group that this worker is in. A kept model needs it in later cells.
    process_group: Any = None
    #: By token, a digest of each `per_worker` factory, and the handle that the factory opened.
    open_handles: dict[str, tuple[bytes | None, Any]] = field(default_factory=dict)
    #: If this process has started workers of its own, this ends them.
    end_own_workers: Callable[[], None] | None = None

    def end_run(self) -> None:
        """Undo what the run set up, and forget all of its state."""
        self.run.cleanup.close()
        self.run = RunState()

    def process_key(self) -> int:
        """Return this process's `process_key`."""
        return process_key(self.run.rank.host, os.getpid())


def process_key(host: int, pid: int) -> int:
    """Return a number that tells a process from all others in its run, even across hosts."""
    return host << 32 | pid


STATE = WorkerState()
