"""The dashboard's table has a row for each process, and on a cluster a heading for each host."""

from collections.abc import Iterator, Sequence
from typing import Any

from nbpar import units
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Host
from nbpar.runtime.run import activity
from nbpar.runtime.run.run import Run
from nbpar.runtime.run.worker_handle import Phase
from nbpar.watch.sampler import ProcessStats
from nbpar.watch.stats import HostStats
from .gauges import NEAR_LIMIT, memory_on

Row = dict[str, Any]

_CHILD_ROWS = 8
#: A worker's line is shown once it has been on one item for this many seconds.
_LINE_AFTER = 2.0


def _plain_row(name: str, depth: int, state: str = "", item: str = "") -> Row:
    row = {"name": name, "depth": depth, "state": state, "item": item, "trend": [], "pid": 0}
    return row | dict.fromkeys(("line", "cpu", "private", "shared", "gpu", "fds"), "")


def capped(rows: list[Row], most: int) -> list[Row]:
    """Return the first rows, and one that counts the rest if that saves space."""
    rest = len(rows) - most
    return [*rows[:most], _plain_row(f"{rest} more", 1)] if rest > 1 else rows


class MachineRows:
    """This makes the rows for one machine's processes. A ``host`` of None means the kernel's."""

    def __init__(self, stats: HostStats | None, runs: Sequence[Run], host: Host | None) -> None:
        processes = stats.stats.processes if stats else []
        self._trends = stats.trends if stats else {}
        self._by_pid = {p.pid: p for p in ([stats.stats.kernel, *processes] if stats else [])}
        self._children: dict[int, list[ProcessStats]] = {}
        for process in processes:
            self._children.setdefault(process.parent, []).append(process)
        #: This has the name, state and item of each pid that nbpar started.
        self._roles: dict[int, tuple[str, str, str]] = {}
        if host is None:
            supervisor, template = POOL.helper_pids()
            self._roles = {supervisor: ("supervisor", "", ""), template: ("template", "", "")}
            self._roles |= {w.child.pid: (w.title, "idle", "") for w in POOL.workers()}
        self.handles = [(r, h) for r in runs for h in r.workers.handles if h.worker.host is host]
        self._lines: dict[int, str] = {}
        for run, handle in self.handles:
            if handle.phase is not Phase.GONE:
                is_rank = not run.scheduler.many_per_worker
                item = "" if is_rank else run.workers.current_item(handle)
                if is_rank or handle.clock >= _LINE_AFTER:
                    self._lines[handle.worker.child.pid] = activity.current_line(
                        handle, run.console
                    )
                self._roles[handle.worker.child.pid] = handle.title, handle.activity.value, item
        self._roles.pop(0, None)

    def row(self, pid: int, depth: int, default_role: tuple[str, str, str]) -> Row:
        name, state, item = self._roles.get(pid, default_role)
        row = _plain_row(name, depth, state, item) | {"line": self._lines.get(pid, "")}
        if (process := self._by_pid.get(pid)) is None:
            return row
        fds = f"{process.fds:,}"
        if limit := process.fd_limit:
            fds = f"{'⚠ ' if process.fds >= NEAR_LIMIT * limit else ''}{fds} of {limit:,}"
        return row | {
            "pid": pid,
            "state": state or process.state,
            "cpu": f"{process.cpu_percent:.0f}%",
            "private": units.size(process.private_bytes),
            "shared": units.size(process.shared_bytes),
            "gpu": units.size(process.gpu_memory) if process.gpu_memory else "",
            "fds": fds,
            "trend": list(self._trends.get(pid, ())),
        }

    def descendants(self, pid: int, depth: int) -> Iterator[Row]:
        for process in self._children.get(pid, ()):
            yield self.row(process.pid, depth, (process.name, "", f"pid {process.pid}"))
            yield from self.descendants(process.pid, depth + 1)

    def workers(self, depth: int = 0) -> Iterator[Row]:
        for _, handle in self.handles:
            pid = handle.worker.child.pid
            yield self.row(pid, depth, (handle.title, handle.activity.value, ""))
            yield from capped(list(self.descendants(pid, depth + 1)), _CHILD_ROWS)


def hosts_of(runs: Sequence[Run]) -> list[Host]:
    hosts = (handle.worker.host for run in runs for handle in run.workers.handles)
    return list(dict.fromkeys(filter(None, hosts)))


def rows_by_host(runs: Sequence[Run]) -> Iterator[Row]:
    """Yield a heading for each host, and its workers below it."""
    for host in hosts_of(runs):
        host_stats = None if host.lost else host.host_stats
        rows = MachineRows(host_stats, runs, host)
        about = ["lost" if host.lost else units.count(len(rows.handles), "worker")]
        if host_stats:
            used, limit = memory_on(host, host_stats.stats, rows.handles[0][0])
            about.append(f"memory {units.size(used)} of {units.size(limit)}")
            about.append(f"{host_stats.stats.procs} of {host_stats.stats.max_procs} processes")
        yield _plain_row(host.name, 0, item=" · ".join(about)) | {"heading": True}
        yield from rows.workers(1)
