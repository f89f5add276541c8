"""This module explains why a worker was lost, and decides when to stop replacing workers."""

import functools
import linecache
import time
from collections import defaultdict

from nbpar import system, units
from nbpar.errors import (
    ForkBombError,
    MemoryLimitError,
    NbparError,
    TaskTimeout,
    WorkerDied,
    add_note,
)
from nbpar.runtime.common.status_page import Line, Stage
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.start_progress import STUCK_SECONDS, StartProgress
from nbpar.runtime.worker.line_tracker import best_line
from nbpar.system import cgroups
from nbpar.watch.budget import MAX_RESTARTS
from .console import Console
from .worker_handle import Phase, WorkerHandle

#: A run gives up when this many workers of one rank have died before they had any work.
_START_TRIES = 3


@functools.lru_cache(maxsize=1)
def _oom_kills_at(_second: int) -> int:
    """Read the container's count at most once a second, since that takes a tenth of a small run."""
    return cgroups.oom_kills()


def _quoted(title: str, line: Line, console: Console) -> str:
    file, number, function = line
    where = "" if function == "<module>" else f", in {function}"
    text = f"\n  {title}: {console.file_label(file)}, line {number}{where}"
    return f"{text}\n    {source}" if (source := linecache.getline(file, number).strip()) else text


def last_line(handle: WorkerHandle, console: Console, *, with_start: bool = False) -> str:
    """Return the lines of an error that give a worker's last line of code, and its host.

    ``with_start`` adds the line that last tried to start a process, if that is another one.
    """
    text, status = "", handle.status
    if line := best_line(handle.lines["stderr"].take_crash_stack()) or status.line():
        text = _quoted("Last line", line, console)
    if with_start and (started := status.started.read(status.item)) and started != line:
        text += _quoted("It last tried to start a process at", started, console)
    return f"{text}\n  Host: {host.name}" if (host := handle.worker.host) else text


def _doing(handle: WorkerHandle, item: str) -> str:
    if handle.phase is Phase.STARTING:
        return "while starting"
    if handle.activity is Phase.LOADING:
        return "while receiving the notebook's code and data"
    if handle.phase is not Phase.BUSY:
        return "while it had no work"
    if item == handle.title:  # A rank is its own item.
        item = "your code"
        if handle.status.stage == Stage.RUNNING:
            return f"while running {item}"
    if handle.status.stage == Stage.RETURNING:
        return f"while sending back the result of {item}"
    return f"on {item}" if handle.status.stage == Stage.RUNNING else f"while receiving {item}"


class CrashTracker:
    """This builds the errors for one run's lost workers. ``item`` names what one was doing."""

    def __init__(self, workers: int, console: Console) -> None:
        self._console = console
        self._most_in_a_row = max(MAX_RESTARTS, 3 * workers)
        #: The deaths since a chunk last finished.
        self.in_a_row = 0
        #: By rank, the deaths of workers that had no chunk.
        self.before_work: defaultdict[int, list[NbparError]] = defaultdict(list)
        self._oom_kills = _oom_kills_at(int(time.monotonic()))
        self._starts: dict[WorkerHandle, StartProgress] = {}

    def check_start(self, handle: WorkerHandle) -> None:
        """Raise if a worker that is starting on this machine makes no progress."""
        if handle.phase is not Phase.STARTING or handle.worker.host:
            return
        if handle not in self._starts:
            self._starts[handle] = StartProgress(handle.worker)
        if self._starts[handle].is_stuck(handle.clock):
            POOL.note_stuck_start()
            said = handle.stderr_tail.decode(errors="replace").strip().splitlines()[-3:]
            problem = f"{handle.title} made no progress for {STUCK_SECONDS:g} s while starting."
            raise TaskTimeout("\n  ".join([problem, *said, _STUCK]))

    def timed_out(self, handle: WorkerHandle, item: str, limit: float) -> TaskTimeout:
        return TaskTimeout(
            f"{handle.title} took more than {limit:g} s {_doing(handle, item)}, and was stopped."
            f"{last_line(handle, self._console)}\n  Raise the timeout if it only needs more time."
        )

    def died(self, handle: WorkerHandle, item: str) -> NbparError:
        """Return the error for a dead worker. Raise if too many have died in a row."""
        worker, doing = handle.worker, _doing(handle, item)
        if worker.host and worker.lost:
            return WorkerDied(
                f"The host {worker.host.name} was lost, and with it {handle.title}, {doing}.\n"
                f"  {worker.launcher.failure_text()}"
            )
        error: NbparError
        if memory := self._memory_that_ran_out(handle):
            error = MemoryLimitError(
                f"The {memory.source} ran out of memory ({units.size(memory.limit)}), and the system killed "
                f"{handle.title} {doing}.{last_line(handle, self._console)}\n"
                "  Use fewer workers, or smaller items."
            )
        else:
            error = self._crashed(handle, doing)
        self.in_a_row += 1
        if self.in_a_row > self._most_in_a_row:
            raise ForkBombError(
                f"{self.in_a_row} workers in a row died with no item finished, so no more were "
                f"started. The last: {error}"
            )
        return error

    def note_death_before_work(self, rank: int, error: NbparError) -> None:
        """Raise if another try is of no use."""
        (errors := self.before_work[rank]).append(error)
        if len(errors) == _START_TRIES:
            add_note(errors[0], f"This happened {_START_TRIES} times, so nbpar gave up.")
            raise errors[0]

    def _memory_that_ran_out(self, handle: WorkerHandle) -> system.Memory | None:
        worker = handle.worker
        if worker.host:
            return worker.host.out_of_memory.pop(worker.child.pid, None)
        if worker.child.exit_code() == -9 and cgroups.oom_kills() > self._oom_kills:
            self._oom_kills += 1
            _oom_kills_at.cache_clear()
            return system.memory()
        return None

    def _crashed(self, handle: WorkerHandle, doing: str) -> WorkerDied:
        code = handle.worker.child.exit_code()
        how = "was stopped" if code is None else system.describe_exit(code)
        lines = [f"{handle.title} {how} {doing}.{last_line(handle, self._console)}"]
        if code is None:
            lines.append(handle.worker.launcher.failure_text())
        elif handle.phase is Phase.STARTING:
            lines += handle.stderr_tail.decode(errors="replace").strip().splitlines()[-3:]
        elif "SIGKILL" in how:
            lines.append(_KILLED)
        elif code < 0 or "killed" in how:
            lines.append(_CRASHED)
        return WorkerDied("\n  ".join(lines))


_STUCK = (
    "Something holds up new Python processes, such as a debugger, a sitecustomize.py or a network "
    "disk. Try again, or run with --workers 0 (or workers=0)."
)
_KILLED = "The system does this when memory runs out. Try fewer workers or smaller items."
_CRASHED = "The crash was in compiled code that this line called, often on a damaged input."
