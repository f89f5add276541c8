"""This module has the dashboard's text: a view without widgets, and the line that a run leaves."""

from nbpar import units
from nbpar.runtime.run.run import Run
from .rows import capped
from .view import HEADINGS, View

_COLUMNS = "{name:<21.20}{state:<10}{cpu:>5}{private:>10}{shared:>10}{fds:>17}  {item}"


def as_text(view: View, most: int = 16) -> str:
    lines = [f"{view['title']}: {view['status']}"]
    for gauge in view["gauges"]:
        detail = gauge["detail"] and f" ({gauge['detail']})"
        lines.append(f"{gauge['label']:<10}{gauge['text']}{detail}")
    lines += [f"Warning: {text}" for text in view["warnings"]]
    for row in [{**HEADINGS, "depth": 0}, *capped(view["rows"], most)]:
        if row.get("heading"):
            lines.append(f"{row['name']}: {row['item']}")
            continue
        item = row["item"] if len(row["item"]) <= 40 else f"{row['item'][:39]}…"
        name = "  " * row["depth"] + row["name"]
        lines.append(_COLUMNS.format_map(row | {"name": name, "item": item}).rstrip())
    return "\n".join([*lines, *view["live"][:most], *filter(None, [view["sent_summary"]])])


def summary(run: Run, *, failed: bool) -> str:
    done, took = units.count(run.done, run.scheduler.noun), units.duration(run.elapsed)
    stopped = f"stopped after {took}" + f", with {done} done" * bool(run.done)
    outcome = stopped if failed else f"{done} in {took}"
    busy = min(1.0, run.workers.busy_seconds / (run.elapsed * run.workers.size))
    peak = f" · workers' peak memory {units.size(run.peak_memory)}" if run.peak_memory else ""
    return f"nbpar: {outcome} · {units.count(run.workers.size, 'worker')} {busy:.0%} busy{peak}"
