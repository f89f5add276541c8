"""This module says what a run's workers are doing, for the dashboard and for an interrupt."""

import linecache
from collections import defaultdict

from nbpar import units
from nbpar.runtime.common.status_page import Stage
from .console import Console
from .worker_group import WorkerGroup
from .worker_handle import Phase, WorkerHandle

#: A worker that has not noted its line for this many seconds is held up by compiled code.
_UNSEEN_SECONDS = 1.0
_MOST_GROUPS, _MOST_ITEMS, _WIDEST_LINE = 8, 4, 200
_BEFORE_WORK = {Phase.STARTING: "starting", Phase.LOADING: "receiving the code and data"}


def current_line(handle: WorkerHandle, console: Console) -> str:
    """Return where a busy worker is in the user's code, with that line's text, or ""."""
    if handle.activity is not Phase.BUSY or handle.status.stage != Stage.RUNNING:
        return ""
    is_unseen = handle.unseen_seconds > _UNSEEN_SECONDS
    if not (line := handle.status.line()):
        return "in compiled code" * is_unseen
    file, number, function = line
    place = f"{console.file_label(file)}, line {number}"
    place += f", in {function}" * (function != "<module>")
    source = linecache.getline(file, number).strip()[:_WIDEST_LINE]
    place += f": {source}" * bool(source)
    return f"last seen at {place}" if is_unseen else f"at {place}"


def describe_all(workers: WorkerGroup, noun: str, *, names_items: bool) -> str:
    """Return a few lines that say where each worker is. Workers in one place share a line."""
    groups: defaultdict[str, list[WorkerHandle]] = defaultdict(list)
    for handle in workers.having(Phase.BUSY, *_BEFORE_WORK):
        groups[_BEFORE_WORK.get(handle.activity) or current_line(handle, workers.console)].append(
            handle
        )
    lines: list[str] = []
    for place, handles in sorted(groups.items(), key=lambda group: len(group[1]))[:_MOST_GROUPS]:
        who = units.numbered(noun, (handle.rank for handle in handles))
        who += " was" if len(handles) == 1 else " were"
        named = map(workers.current_item, handles[:_MOST_ITEMS] if names_items else ())
        if items := ", ".join(filter(None, named)):
            more = f" and {len(handles) - _MOST_ITEMS} more" * (len(handles) > _MOST_ITEMS)
            lines += f"  {who} on {items}{more}", *[f"    {place}"] * bool(place)
        else:
            lines.append(f"  {who} {place or 'running'}")
    return "\n".join(lines)
