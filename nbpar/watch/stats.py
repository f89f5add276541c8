"""This module defines the figures that `nbpar.stats` returns."""

from dataclasses import dataclass

from .sampler import ProcessStats


@dataclass(frozen=True)
class Stats:
    """These are the memory and processes of the kernel and all its descendants, at one moment."""

    kernel: ProcessStats
    #: Every descendant of the kernel, whoever started it, each parent before its children.
    processes: list[ProcessStats]
    #: The kernel and its descendants together, with shared data counted once.
    total_bytes: int
    #: The container's memory limit or the machine's memory, and what is still free of it.
    limit_bytes: int
    free_bytes: int
    limited_by: str  # "container" or "machine"
    #: The segments that are kept for reuse.
    segments: int
    segment_bytes: int
    dev_shm_bytes: int | None
    dev_shm_limit: int | None
    #: The processes that count against the budget, and the budget.
    procs: int
    max_procs: int
    warnings: list[str]


@dataclass(frozen=True)
class HostStats:
    """This says what the dashboard shows of one machine."""

    stats: Stats
    #: By pid, each process's recent private memory.
    trends: dict[int, list[int]]
