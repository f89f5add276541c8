"""What the dashboard shows, as plain data with every figure already in words."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from nbpar import units
from nbpar.runtime.monitor import guards
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.pool.worker import Host
from nbpar.runtime.run.run import Run, active_runs
from nbpar.runtime.run.worker_handle import Phase
from nbpar.system import usage
from nbpar.transfer.costs import VariableCost
from nbpar.watch.sampler import ProcessStats
from nbpar.watch.stats import HostStats, Stats

View = dict[str, Any]

_CHILD_ROWS = 8
_SENT_ROWS = 30
_NEAR = 0.85
HEADINGS = {
    "name": "Process",
    "state": "State",
    "item": "Item",
    "cpu": "CPU",
    "private": "Private",
    "trend": "Trend",
    "shared": "Shared",
    "fds": usage.DESCRIPTORS,
    "variable": "Variable",
    "kind": "Type",
    "once": "Shared, held once",
    "each": "Copied to each worker, pickled",
}


def _gauge(label: str, text: str, share: float | None, detail: str, *, limit: bool = True) -> View:
    near = limit and share is not None and share >= _NEAR
    return {"label": label, "text": text, "share": share, "detail": detail, "near": near}


def _resources(stats: Stats, runs: Sequence[Run]) -> list[View]:
    total, limit = stats.total_bytes, stats.limit_bytes
    detail = f"with the notebook; {units.size(stats.free_bytes)} free"
    detail += " in the container" * (stats.limited_by == "container")
    if len(runs) == 1 and runs[0].options.max_memory and MONITOR.latest:
        total, limit = guards.memory_of(runs[0], MONITOR.latest), runs[0].options.max_memory
        detail = "this run, against --max-memory"
    segments = units.count(stats.segments, "segment")
    if stats.dev_shm_limit and stats.dev_shm_bytes is not None:
        shm = f"/dev/shm {stats.dev_shm_bytes / stats.dev_shm_limit:.0%} full"
        segments += (
            f"; ⚠ {shm}" if stats.dev_shm_bytes >= _NEAR * stats.dev_shm_limit else f"; {shm}"
        )
    shared = stats.segment_bytes
    return [
        _gauge("Memory", f"{units.size(total)} of {units.size(limit)}", total / limit, detail),
        _gauge("Shared", units.size(shared), shared / stats.limit_bytes, segments),
        _processes(stats, "busy workers and their children"),
    ]


def _processes(stats: Stats, detail: str) -> View:
    text = f"{stats.procs} of {stats.max_procs}"
    return _gauge("Processes", text, stats.procs / stats.max_procs, detail)


def _memory_on(host: Host, stats: Stats, run: Run) -> tuple[int, int]:
    """What a host uses and may use. Against --max-memory, only the run's own counts."""
    if run.options.max_memory:
        return max(host.used.values(), default=0), run.options.max_memory
    return stats.total_bytes, stats.limit_bytes


def _resources_of(hosts: Sequence[Host], run: Run) -> list[View]:
    """The limits hold for each host, so each gauge shows the host that is nearest its own."""
    seen = {host: host.host_stats.stats for host in hosts if host.host_stats and not host.lost}
    if not seen:
        return []
    memory = {host: _memory_on(host, stats, run) for host, stats in seen.items()}
    fullest = max(memory, key=lambda host: memory[host][0] / memory[host][1])
    busiest = max(seen, key=lambda host: seen[host].procs / seen[host].max_procs)
    (used, limit), shared = memory[fullest], run.sender.shared_bytes
    most = ", the fullest host" * (len(seen) > 1)
    return [
        _gauge(
            "Memory",
            f"{units.size(used)} of {units.size(limit)}",
            used / limit,
            f"on {fullest.name}{most}",
        ),
        _gauge("Shared", units.size(shared), shared / limit, "held once on each host"),
        _processes(seen[busiest], f"on {busiest.name}{most}"),
    ]


def _progress(run: Run) -> View:
    noun = f"{run.scheduler.noun}s"
    text = f"{run.done:,} {noun}" if run.total is None else f"{run.done:,} of {run.total:,} {noun}"
    parts = []
    if rate := run.rate:
        parts.append(
            f"{rate:,.0f} a second"
            if rate >= 10
            else f"{rate:.1f} a second"
            if rate >= 1
            else f"{units.duration(1 / rate)} each"
        )
    if (left := run.seconds_left) is not None:
        parts.append(f"about {units.duration(left)} left")
    share = run.done / run.total if run.total else None
    return _gauge("Done", text, share, ", ".join(parts), limit=False)


def _row(
    process: ProcessStats | None,
    name: str,
    depth: int,
    state: str = "",
    item: str = "",
    trend: Sequence[int] = (),
) -> View:
    row: View = dict.fromkeys(("cpu", "private", "shared", "fds"), "")
    row |= {"name": name, "depth": depth, "state": state, "item": item, "trend": [], "pid": 0}
    if process is None:
        return row
    near = process.fd_limit and process.fds >= _NEAR * process.fd_limit
    return row | {
        "pid": process.pid,
        "state": state or process.state,
        "cpu": f"{process.cpu_percent:.0f}%",
        "private": units.size(process.private_bytes),
        "shared": units.size(process.shared_bytes),
        "fds": ("⚠ " if near else "")
        + f"{process.fds:,}"
        + (f" of {process.fd_limit:,}" if process.fd_limit else ""),
        "trend": list(trend),
    }


class _Rows:
    """The processes of one machine."""

    def __init__(
        self, host_stats: HostStats | None, runs: Sequence[Run], host: Host | None = None
    ) -> None:
        processes = host_stats.stats.processes if host_stats else []
        self.trends = host_stats.trends if host_stats else {}
        self.by_pid = {process.pid: process for process in processes}
        self.children: dict[int, list[ProcessStats]] = {}
        for process in processes:
            self.children.setdefault(process.parent, []).append(process)
        #: By pid: name, state and item.
        self.roles: dict[int, tuple[str, str, str]] = {}
        if host is None:
            supervisor, template = POOL.helper_pids()
            self.roles = {supervisor: ("supervisor", "", ""), template: ("template", "", "")}
            self.roles |= {w.child.pid: (f"worker {w.rank}", "idle", "") for w in POOL.workers()}
        self.handles = [
            (run, s) for run in runs for s in run.workers.handles if s.worker.host is host
        ]
        for run, handle in self.handles:
            if handle.phase is not Phase.GONE:
                item = run.workers.current_item(handle)
                if item and not run.scheduler.many_per_worker:
                    line = handle.worker.status.line()
                    item = f"{run.console.file_label(line[0])}, line {line[1]}" if line else ""
                self.roles[handle.worker.child.pid] = handle.title, handle.phase.value, item
        self.roles.pop(0, None)

    def row(self, pid: int, depth: int, role: tuple[str, str, str]) -> View:
        name, state, item = self.roles.get(pid, role)
        return _row(self.by_pid.get(pid), name, depth, state, item, self.trends.get(pid, ()))

    def below(self, pid: int, depth: int) -> Iterator[View]:
        for process in self.children.get(pid, ()):
            yield self.row(process.pid, depth, (process.name, "", f"pid {process.pid}"))
            yield from self.below(process.pid, depth + 1)

    def of_handles(self, depth: int = 0) -> Iterator[View]:
        for _, handle in self.handles:
            pid = handle.worker.child.pid
            yield self.row(pid, depth, (handle.title, handle.phase.value, ""))
            yield from _capped(list(self.below(pid, depth + 1)), _CHILD_ROWS)


def _hosts_of(runs: Sequence[Run]) -> list[Host]:
    hosts = (handle.worker.host for run in runs for handle in run.workers.handles)
    return list(dict.fromkeys(filter(None, hosts)))


def _rows_by_host(runs: Sequence[Run]) -> Iterator[View]:
    """A heading for each host, and its workers below it."""
    for host in _hosts_of(runs):
        host_stats = None if host.lost else host.host_stats
        rows = _Rows(host_stats, runs, host)
        about = ["lost" if host.lost else units.count(len(rows.handles), "worker")]
        if host_stats:
            used, limit = _memory_on(host, host_stats.stats, rows.handles[0][0])
            about.append(f"memory {units.size(used)} of {units.size(limit)}")
            about.append(f"{host_stats.stats.procs} of {host_stats.stats.max_procs} processes")
        yield _row(None, host.name, 0, item=" · ".join(about)) | {"heading": True}
        yield from rows.of_handles(1)


def _capped(rows: list[View], most: int) -> list[View]:
    return (
        rows if len(rows) <= most + 1 else [*rows[:most], _row(None, f"{len(rows) - most} more", 1)]
    )


def _view(title: str, status: str, gauges: list[View], rows: list[View], stats: Stats) -> View:
    view = {"title": title, "status": status, "gauges": gauges, "rows": rows, "standing": False}
    view |= {"warnings": stats.warnings, "headings": HEADINGS, "method": usage.METHOD}
    return view | {"live": [], "sent": [], "sent_summary": ""}


def _sent(sent: list[VariableCost]) -> View:
    shared, copied = sum(row.shared for row in sent), sum(row.copied for row in sent)
    rows = [
        {
            "variable": row.label,
            "kind": row.kind,
            "once": units.size(row.shared) if row.shared else "",
            "each": units.size(row.copied),
        }
        for row in sent[:_SENT_ROWS]
    ]
    summary = (
        f"What was sent: {units.count(len(sent), 'variable')}, {units.size(shared)} shared, "
        f"{units.size(copied)} copied into each worker"
    )
    return {"sent": rows, "sent_summary": summary}


class ViewBuilder:
    def __init__(self) -> None:
        self._sent: tuple[object, View] = None, {}

    def of_runs(self, runs: Sequence[Run]) -> View:
        host_stats, first, hosts = MONITOR.host_stats(), runs[0], _hosts_of(runs)
        gauges = [_progress(first)] if len(runs) == 1 and first.scheduler.shows_progress else []
        workers = units.count(sum(run.workers.size for run in runs), "worker")
        if hosts:
            workers += f" on {units.count(sum(not host.lost for host in hosts), 'host')}"
        status = f"{workers}, {units.duration(max(run.elapsed for run in runs))}"
        rows = [*_Rows(host_stats, runs).of_handles(), *_rows_by_host(runs)]
        gauges += _resources_of(hosts, first) if hosts else _resources(host_stats.stats, runs)
        warnings = host_stats.stats.warnings + [
            f"On {host.name}: {text}"
            for host in hosts
            for text in (
                host.host_stats.stats.warnings if host.host_stats and not host.lost else ()
            )
        ]
        if self._sent[0] != (key := (id(first.sender), len(first.sender.definitions))):
            self._sent = key, _sent(first.sender.sent(exact=True))
        live = [line for run in runs for line in run.unfinished_lines()]
        return (
            _view("nbpar", status, gauges, rows, host_stats.stats)
            | self._sent[1]
            | {"live": live, "warnings": warnings}
        )


def of_everything() -> View:
    stats, trends = (host_stats := MONITOR.host_stats()).stats, host_stats.trends
    rows = [_row(stats.kernel, "notebook", 0, "", f"pid {os.getpid()}", trends[stats.kernel.pid])]
    rows += _capped(list(_Rows(host_stats, active_runs()).below(os.getpid(), 1)), 300)
    rows += _rows_by_host(active_runs())
    status = f"the kernel and {units.count(len(stats.processes), 'descendant')}"
    return _view("nbpar top", status, _resources(stats, ()), rows, stats) | {"standing": True}


def summary(run: Run, *, failed: bool) -> str:
    done, took = units.count(run.done, run.scheduler.noun), units.duration(run.elapsed)
    outcome = f"stopped after {took}" + f", with {done} done" * bool(run.done)
    busy = min(1.0, run.workers.busy_seconds / (run.elapsed * run.workers.size))
    parts = [
        outcome if failed else f"{done} in {took}",
        f"{units.count(run.workers.size, 'worker')} {busy:.0%} busy",
    ]
    if run.peak_memory:
        parts.append(f"workers' peak memory {units.size(run.peak_memory)}")
    return f"nbpar: {' · '.join(parts)}"


def as_text(view: View, most: int = 16) -> str:
    """The same view for a front end without widgets."""
    lines = [f"{view['title']}: {view['status']}"]
    lines += [
        f"{g['label']:<10}{g['text']}" + (g["detail"] and f" ({g['detail']})")
        for g in view["gauges"]
    ]
    lines += [f"Warning: {text}" for text in view["warnings"]]
    for row in [{**HEADINGS, "depth": 0}, *_capped(view["rows"], most)]:
        if row.get("heading"):
            lines.append(f"{row['name']}: {row['item']}")
            continue
        item = row["item"] if len(row["item"]) <= 40 else f"{row['item'][:39]}…"
        name = ("  " * row["depth"] + row["name"])[:20]
        lines.append(
            f"{name:<21}{row['state']:<10}{row['cpu']:>5}{row['private']:>10}{row['shared']:>10}"
            f"{row['fds']:>17}  {item}".rstrip()
        )
    return "\n".join([*lines, *view["live"][:most], *filter(None, [view["sent_summary"]])])
