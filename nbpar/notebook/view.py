"""What the dashboard shows, as plain data with every figure already in words."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import Any

from .. import units
from ..runtime import advice, guards
from ..runtime.monitor import MONITOR, Stats
from ..runtime.pool import POOL
from ..runtime.run import Run
from ..runtime.seat import State
from ..system import usage
from ..transfer import Sent
from ..watch.sampler import ProcessStats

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
    "shared": "Shared",
    "fds": usage.DESCRIPTORS,
    "variable": "Variable",
    "kind": "Type",
    "once": "Shared, held once",
    "each": "Copied into each worker",
}


def _gauge(label: str, text: str, share: float | None, detail: str, *, limit: bool = True) -> View:
    near = limit and share is not None and share >= _NEAR
    return {"label": label, "text": text, "share": share, "detail": detail, "near": near}


def _resources(stats: Stats, runs: Sequence[Run]) -> list[View]:
    total, limit = stats.total_bytes, stats.limit_bytes
    detail = f"{units.size(stats.free_bytes)} free in the {stats.limited_by}"
    if len(runs) == 1 and runs[0].options.max_memory and MONITOR.latest:
        total, limit = guards.memory_of(runs[0], MONITOR.latest), runs[0].options.max_memory
        detail = "this run, against --max-memory"
    shm = ""
    if stats.dev_shm_limit and stats.dev_shm_bytes is not None:
        shm = f"/dev/shm: {units.size(stats.dev_shm_bytes)} of {units.size(stats.dev_shm_limit)}"
        shm = f"⚠ {shm}" if stats.dev_shm_bytes >= _NEAR * stats.dev_shm_limit else shm
    segments = f"{units.size(stats.segment_bytes)} in {units.count(stats.segments, 'segment')}"
    return [
        _gauge("Memory", f"{units.size(total)} of {units.size(limit)}", total / limit, detail),
        _gauge("Shared", segments, stats.segment_bytes / stats.limit_bytes, shm),
        _gauge(
            "Processes",
            f"{stats.procs} of {stats.max_procs}",
            stats.procs / stats.max_procs,
            "busy workers and their children",
        ),
    ]


def _progress(run: Run) -> View:
    noun = "ranks" if run.ranked else "items"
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
    process: ProcessStats | None, name: str, depth: int, state: str = "", item: str = ""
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
        "trend": MONITOR.history.sparkline(process.pid),
    }


class _Rows:
    def __init__(self, stats: Stats, runs: Sequence[Run]) -> None:
        self.by_pid = {process.pid: process for process in stats.processes}
        self.children: dict[int, list[ProcessStats]] = {}
        for process in stats.processes:
            self.children.setdefault(process.parent, []).append(process)
        supervisor, template = POOL.helpers()
        #: By pid: name, state and item.
        self.roles = {supervisor: ("supervisor", "", ""), template: ("template", "", "")}
        self.roles |= {w.child.pid: (f"worker {w.rank}", "idle", "") for w in POOL.workers()}
        for run in runs:
            for seat in run.having(*set(State) - {State.GONE}):
                item = run.subject(seat)
                if run.ranked and item:
                    line = seat.worker.slot.line()
                    item = f"{run.reporter.place(line[0])}, line {line[1]}" if line else ""
                self.roles[seat.worker.child.pid] = seat.title, seat.state.value, item
        self.roles.pop(0, None)

    def below(self, pid: int, depth: int) -> Iterator[View]:
        for process in self.children.get(pid, ()):
            name, state, item = self.roles.get(
                process.pid, (process.name, "", f"pid {process.pid}")
            )
            yield _row(process, name, depth, state, item)
            yield from self.below(process.pid, depth + 1)

    def of_seats(self, runs: Sequence[Run]) -> Iterator[View]:
        for seat in (seat for run in runs for seat in run.seats):
            pid = seat.worker.child.pid
            name, state, item = self.roles.get(pid, (seat.title, seat.state.value, ""))
            yield _row(self.by_pid.get(pid), name, 0, state, item)
            yield from _capped(list(self.below(pid, 1)), _CHILD_ROWS)


def _capped(rows: list[View], most: int) -> list[View]:
    return (
        rows if len(rows) <= most + 1 else [*rows[:most], _row(None, f"{len(rows) - most} more", 1)]
    )


def _view(title: str, status: str, gauges: list[View], rows: list[View], stats: Stats) -> View:
    view = {"title": title, "status": status, "gauges": gauges, "rows": rows, "standing": False}
    view |= {"warnings": stats.warnings, "headings": HEADINGS, "method": usage.METHOD}
    return view | {"live": [], "sent": [], "sent_summary": "", "hints": []}


def _sent(sent: list[Sent]) -> View:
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
    return {
        "sent": rows,
        "sent_summary": summary,
        "hints": list(filter(None, map(advice.on_copy, sent))),
    }


class Viewer:
    def __init__(self) -> None:
        self._sent: tuple[object, View] = None, {}

    def of_runs(self, runs: Sequence[Run]) -> View:
        stats, first = MONITOR.stats(), runs[0]
        gauges = (
            [_progress(first)] if len(runs) == 1 and not (first.background and first.ranked) else []
        )
        workers = units.count(sum(run.size for run in runs), "worker")
        status = f"{workers}, {units.duration(max(run.elapsed for run in runs))}"
        rows = list(_Rows(stats, runs).of_seats(runs))
        if self._sent[0] != (key := (id(first.origin), len(first.origin.definitions))):
            self._sent = key, _sent(first.origin.sent(exact=True))
        live = [line for run in runs for line in run.unfinished_lines()]
        return (
            _view("nbpar", status, gauges + _resources(stats, runs), rows, stats)
            | self._sent[1]
            | {"live": live}
        )


def of_everything() -> View:
    stats = MONITOR.stats()
    rows = [_row(stats.kernel, "notebook", 0, item=f"pid {os.getpid()}")]
    rows += _capped(list(_Rows(stats, MONITOR.runs).below(os.getpid(), 1)), 300)
    status = f"the kernel and {units.count(len(stats.processes), 'descendant')}"
    return _view("nbpar top", status, _resources(stats, ()), rows, stats) | {"standing": True}


def summary(run: Run, *, failed: bool) -> str:
    noun = "rank" if run.ranked else "item"
    done = (
        f"stopped after {units.count(run.done, noun)} and"
        if failed
        else f"{units.count(run.done, noun)} in"
    )
    busy = min(1.0, run.busy / (run.elapsed * run.size))
    parts = [
        f"{done} {units.duration(run.elapsed)}",
        f"{units.count(run.size, 'worker')} {busy:.0%} busy",
    ]
    if run.peak_memory:
        parts.append(f"peak memory {units.size(run.peak_memory)}")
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
        name = ("  " * row["depth"] + row["name"])[:20]
        lines.append(
            f"{name:<21}{row['state']:<10}{row['cpu']:>5}{row['private']:>10}{row['shared']:>10}"
            f"{row['fds']:>17}  {row['item'][:40]}".rstrip()
        )
    return "\n".join([*lines, *view["live"][:most], *filter(None, [view["sent_summary"]])])
