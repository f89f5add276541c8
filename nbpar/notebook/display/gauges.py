"""The dashboard's gauges show a run's progress, and its memory and processes against the limits."""

from collections.abc import Sequence
from typing import Any

from nbpar import units
from nbpar.runtime.monitor import guards
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.worker import Host
from nbpar.runtime.run.run import Run
from nbpar.watch.stats import Stats

Gauge = dict[str, Any]

#: A figure is marked from this fraction of its limit on.
NEAR_LIMIT = 0.85


def _gauge(label: str, text: str, share: float | None, detail: str) -> Gauge:
    near = share is not None and share >= NEAR_LIMIT
    return {"label": label, "text": text, "share": share, "detail": detail, "near": near}


def _memory(used: int, limit: int, detail: str) -> Gauge:
    return _gauge("Memory", f"{units.size(used)} of {units.size(limit)}", used / limit, detail)


def _processes(stats: Stats, detail: str) -> Gauge:
    text = f"{stats.procs} of {stats.max_procs}"
    return _gauge("Processes", text, stats.procs / stats.max_procs, detail)


def of_machine(stats: Stats, runs: Sequence[Run]) -> list[Gauge]:
    used, limit, shared = stats.total_bytes, stats.limit_bytes, stats.segment_bytes
    detail = f"with the notebook; {units.size(stats.free_bytes)} free"
    detail += " in the container" * (stats.limited_by == "container")
    if len(runs) == 1 and runs[0].options.max_memory and MONITOR.latest:
        used, limit = guards.memory_of(runs[0], MONITOR.latest), runs[0].options.max_memory
        detail = "this run, against --max-memory"
    segments = units.count(stats.segments, "segment")
    if stats.dev_shm_limit and stats.dev_shm_bytes is not None:
        full = stats.dev_shm_bytes / stats.dev_shm_limit
        segments += f"; {'⚠ ' if full >= NEAR_LIMIT else ''}/dev/shm {full:.0%} full"
    return [
        _memory(used, limit, detail),
        _gauge("Shared", units.size(shared), shared / stats.limit_bytes, segments),
        _processes(stats, "busy workers and their children"),
    ]


def live_stats(hosts: Sequence[Host]) -> dict[Host, Stats]:
    """Return the latest figures of the hosts that have sent any and are not lost."""
    return {host: host.host_stats.stats for host in hosts if host.host_stats and not host.lost}


def memory_on(host: Host, stats: Stats, run: Run) -> tuple[int, int]:
    """Return what a host uses and may use. Against --max-memory, only the run's own use counts."""
    if run.options.max_memory:
        return max(host.used.values(), default=0), run.options.max_memory
    return stats.total_bytes, stats.limit_bytes


def of_hosts(hosts: Sequence[Host], run: Run) -> list[Gauge]:
    """Return a cluster's gauges. Limits are per host, so each shows the host nearest its limit."""
    if not (seen := live_stats(hosts)):
        return []
    memory = {host: memory_on(host, stats, run) for host, stats in seen.items()}
    fullest = max(memory, key=lambda host: memory[host][0] / memory[host][1])
    busiest = max(seen, key=lambda host: seen[host].procs / seen[host].max_procs)
    (used, limit), shared = memory[fullest], run.sender.costs.shared_bytes
    most = ", the fullest host" * (len(seen) > 1)
    return [
        _memory(used, limit, f"on {fullest.name}{most}"),
        _gauge("Shared", units.size(shared), shared / limit, "held once on each host"),
        _processes(seen[busiest], f"on {busiest.name}{most}"),
    ]


def of_progress(run: Run) -> Gauge:
    done = f"{run.done:,}" if run.total is None else f"{run.done:,} of {run.total:,}"
    parts = [f"{run.scheduler.failed:,} failed"] if run.scheduler.failed else []
    if rate := run.rate:
        per_second = f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
        parts.append(f"{per_second} a second" if rate >= 1 else f"{units.duration(1 / rate)} each")
    if (left := run.seconds_left) is not None:
        parts.append(f"about {units.duration(left)} left")
    share = run.done / run.total if run.total else None
    gauge = _gauge("Done", f"{done} {run.scheduler.noun}s", share, ", ".join(parts))
    return gauge | {"near": False}
