"""A view is what the dashboard shows, as plain data with every figure already in words."""

import os
import time
from collections.abc import Sequence
from typing import Any

from nbpar import units
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.run.run import Run, active_runs
from nbpar.system import usage
from nbpar.transfer.costs import VariableCost
from . import gauges
from .rows import MachineRows, Row, capped, hosts_of, rows_by_host

View = dict[str, Any]

_SENT_ROWS = 30
HEADINGS = {
    "name": "Process",
    "state": "State",
    "item": "Item",
    "cpu": "CPU",
    "private": "Private",
    "trend": "Trend",
    "shared": "Shared",
    "gpu": "GPU memory",
    "fds": usage.DESCRIPTORS,
    "variable": "Variable",
    "kind": "Type",
    "once": "Shared, held once",
    "each": "Copied to each worker, pickled",
}


def _view(title: str, status: str, shown: list[gauges.Gauge], rows: list[Row], **more: Any) -> View:
    view: View = {"title": title, "status": status, "gauges": shown, "rows": rows, "button": ""}
    view |= {"headings": HEADINGS, "method": usage.METHOD}
    view |= {"taken": time.strftime("%Y-%m-%d %H:%M:%S %Z")}
    view |= {"has_gpu": any(row["gpu"] for row in rows)}
    return view | {"live": [], "sent": [], "sent_summary": ""} | more


def _sent_table(sent: list[VariableCost]) -> View:
    shared, copied = sum(cost.shared for cost in sent), sum(cost.copied for cost in sent)
    rows = []
    for cost in sent[:_SENT_ROWS]:
        once, each = units.size(cost.shared) if cost.shared else "", units.size(cost.copied)
        rows.append({"variable": cost.label, "kind": cost.kind, "once": once, "each": each})
    summary = (
        f"What was sent: {units.count(len(sent), 'variable')}, {units.size(shared)} shared, "
        f"{units.size(copied)} copied into each worker"
    )
    return {"sent": rows, "sent_summary": summary}


class ViewBuilder:
    """This builds views of runs. It caches the table of what was sent, which is slow to make."""

    def __init__(self) -> None:
        self._sent: tuple[object, View] = None, {}

    def of_runs(self, runs: Sequence[Run]) -> View:
        local, first, hosts = MONITOR.host_stats(), runs[0], hosts_of(runs)
        has_progress = len(runs) == 1 and first.scheduler.shows_progress
        shown = [gauges.of_progress(first)] if has_progress else []
        shown += gauges.of_hosts(hosts, first) if hosts else gauges.of_machine(local.stats, runs)
        noun = first.scheduler.feed.process_noun
        workers = units.count(sum(run.workers.size for run in runs), noun)
        if hosts:
            workers += f" on {units.count(sum(not host.lost for host in hosts), 'host')}"
        status = f"{workers}, {units.duration(max(run.elapsed for run in runs))}"
        rows = [*MachineRows(local, runs, None).workers(), *rows_by_host(runs)]
        warnings = list(local.stats.warnings)
        for host, stats in gauges.live_stats(hosts).items():
            warnings += [f"On {host.name}: {text}" for text in stats.warnings]
        if self._sent[0] != (key := (id(first.sender), len(first.sender.definitions))):
            self._sent = key, _sent_table(first.sender.sent(exact=True))
        live = [line for run in runs for line in run.unfinished_lines()]
        return _view("nbpar", status, shown, rows, warnings=warnings, live=live, **self._sent[1])

    def of_job(self, run: Run) -> View:
        return self.of_runs([run]) | {"title": "nbpar job", "button": "Cancel"}


def of_everything() -> View:
    """Return the view of `%nbpar top`: the kernel, all its descendants, and the hosts in use."""
    local, runs, pid = MONITOR.host_stats(), active_runs(), os.getpid()
    stats, machine = local.stats, MachineRows(local, runs, None)
    rows = [machine.row(pid, 0, ("notebook", "", f"pid {pid}"))]
    rows += [*capped(list(machine.descendants(pid, 1)), 300), *rows_by_host(runs)]
    status = f"the kernel and {units.count(len(stats.processes), 'descendant')}"
    shown = gauges.of_machine(stats, ())
    return _view("nbpar top", status, shown, rows, warnings=stats.warnings, button="Close")
