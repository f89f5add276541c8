"""This module defines the figures that `nbpar.stats` returns."""

from dataclasses import dataclass

from .sampler import ProcessStats


@dataclass(frozen=True)
class Stats:
    """These are the memory and processes of the kernel and all its descendants, at one moment.

    Attributes:
        kernel: The kernel's own figures.
        processes: Every descendant of the kernel, whoever started it, each before its children.
        total_bytes: The memory of them all, with shared data counted once.
        limit_bytes: The memory limit, of which ``free_bytes`` are left.
        limited_by: Whose limit that is, "container" or "machine".
        segments: How many pieces of shared memory are kept for reuse. They have ``segment_bytes``.
        dev_shm_bytes: What is used of ``/dev/shm``, whose size is ``dev_shm_limit``, or None.
        procs: The processes that count against the budget, which is ``max_procs``.
        warnings: The widget's warnings, during a run.
    """

    kernel: ProcessStats
    processes: list[ProcessStats]
    total_bytes: int
    limit_bytes: int
    free_bytes: int
    limited_by: str
    segments: int
    segment_bytes: int
    dev_shm_bytes: int | None
    dev_shm_limit: int | None
    procs: int
    max_procs: int
    warnings: list[str]


@dataclass(frozen=True)
class HostStats:
    """This says what the dashboard shows of one machine."""

    stats: Stats
    #: By pid, each process's recent private memory.
    trends: dict[int, list[int]]
