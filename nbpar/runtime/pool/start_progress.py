"""This module tells a slow start from one that is stuck.

A start may rightly take minutes, when torch is imported from a slow disk on a busy machine. All
that time, the processes that do it use the CPU, change in size or wait for the disk. One that waits
for something that never comes does none of these, even if it wakes now and then to look.
"""

import contextlib

import psutil

from .worker import Worker

#: A start is stuck when it has made no progress for this many seconds.
STUCK_SECONDS = 12.0
_LOOK_SECONDS = 1.0
#: Less CPU time than this is what waking to look takes.
_WORK_SECONDS = 0.2


class StartProgress:
    """This follows the start of one worker on this machine."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._looked_at = self._progress_at = 0.0
        #: The processes' CPU time and their sizes by pid, when progress was last seen.
        self._cpu = 0.0
        self._sizes: dict[int, int] = {}

    def is_stuck(self, waited: float) -> bool:
        """Return whether the start is stuck, now that the run has ``waited`` so many seconds."""
        if abs(waited - self._looked_at) < _LOOK_SECONDS:
            return False
        self._looked_at = waited
        cpu, sizes, is_reading = 0.0, {}, False
        for process in self._processes():
            with contextlib.suppress(psutil.Error):
                cpu += sum(process.cpu_times()[:4])
                sizes[process.pid] = process.memory_info().rss
                is_reading |= process.status() == psutil.STATUS_DISK_SLEEP
        if is_reading or sizes != self._sizes or cpu - self._cpu > _WORK_SECONDS:
            self._progress_at, self._cpu, self._sizes = waited, cpu, sizes
        return waited - self._progress_at > STUCK_SECONDS

    def _processes(self) -> list[psutil.Process]:
        """Return the worker or else the helper that is to start it, with its descendants."""
        supervisor, template = self._worker.launcher.helpers()
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(self._worker.child.pid or template or supervisor)
            return [process, *process.children(recursive=True)]
        return []
