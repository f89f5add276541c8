"""This module words the parts of a report that its text and its picture have in common."""

from collections.abc import Iterator
from typing import NamedTuple

from nbpar import units
from nbpar.transfer.costs import FRAMES
from nbpar.units import precise_duration as duration
from .figures import ACTIVITIES, Figures
from .timeline import Span

_MOST_ROWS = 12


class Table(NamedTuple):
    """This is a table whose first row has the headings, and whose first column has names."""

    rows: list[list[str]]
    note: str = ""


def heading(figures: Figures) -> str:
    done, took = units.count(figures.done, figures.noun), duration(figures.seconds)
    workers = f" on {units.count(figures.workers, 'worker')}" * (figures.noun != "rank")
    ending = f"stopped after {took}" if figures.was_stopped else f"in {took}"
    return f"nbpar report for {figures.title}: {done}{workers}{',' * figures.was_stopped} {ending}"


def lane_name(figures: Figures, number: int) -> str:
    return f"{'rank' if figures.noun == 'rank' else 'worker'} {number}"


def shares(figures: Figures) -> dict[str, str]:
    """Return each activity's time for the average worker, in words."""
    total = sum(figures.time.values())
    return {name: f"{duration(s)} ({s / total:.0%})" for name, s in figures.time.items()}


def columns(lane: list[Span], seconds: float, count: int) -> list[str]:
    """Cut a lane into columns of equal time, and return an activity for each.

    What a column cannot show is owed to later columns, so that many short chunks look as mixed as
    they are.
    """
    step, owed = seconds / count, dict.fromkeys(ACTIVITIES, 0.0)
    found = [dict.fromkeys(ACTIVITIES[:-1], 0.0) for _ in range(count)]
    for name, start, end, density in _pieces(lane, step):
        for at in range(int(start / step), min(count, int(end / step) + 1)):
            found[at][name] += density * max(0.0, min(end, (at + 1) * step) - max(start, at * step))
    shown = []
    for column in found:
        column["waiting"] = max(0.0, step - sum(column.values()))
        for name, part in column.items():
            owed[name] += part
        shown.append(chosen := max((n for n in column if column[n] > 0), key=owed.__getitem__))
        owed[chosen] -= step
    return shown


def _pieces(lane: list[Span], step: float) -> Iterator[tuple[str, float, float, float]]:
    """Yield each activity with its start, its end, and the share of that time which it has."""
    for span in lane:
        start, length = span.start, span.end - span.start
        for name, part in zip(ACTIVITIES, span[2:], strict=False):
            if part and length > 3 * step:
                yield name, start, (start := start + part), 1.0
            elif part and length > 0:  # It may be several chunks that were joined.
                yield name, span.start, span.end, part / length


def _slowest(figures: Figures) -> Iterator[Table]:
    if figures.slowest and figures.noun != "rank":
        rows = [[s.name, duration(s.seconds), str(s.worker)] for s in figures.slowest]
        yield Table([["Slowest items", "Time", "Worker"], *rows])


def _sent(figures: Figures) -> Table:
    large = [cost for cost in figures.sent if cost.shared or cost.copied > FRAMES]
    rows = [["Data", "Shared, held once", "Copied"]]
    for cost in large[:_MOST_ROWS]:
        copied = f"{units.size(cost.copied)} to each worker" if cost.copied > FRAMES else ""
        rows.append([f"`{cost.label}`", units.size(cost.shared) if cost.shared else "", copied])
    if figures.noun != "rank":
        rows.append(["the items", "", units.size(figures.item_bytes)])
    rows.append(["the results", "", units.size(figures.result_bytes)])
    rest = [f"`{cost.label}`" for cost in figures.sent if cost not in large[:_MOST_ROWS]]
    more = f" and {len(rest) - _MOST_ROWS} more" * (len(rest) > _MOST_ROWS)
    return Table(rows, f"Smaller variables: {', '.join(rest[:_MOST_ROWS])}{more}." * bool(rest))


def _profile(figures: Figures) -> Iterator[Table]:
    if figures.profile is None:
        return
    rows = [["Your functions", "Own time", "With calls", "Calls"]]
    for each in figures.profile[:_MOST_ROWS]:
        times = duration(each.own_seconds), duration(each.seconds)
        rows.append([f"`{each.name}` ({each.place})", *times, f"{each.calls:,}"])
    note = "Times are added up over the workers. A function's own time includes the libraries that it calls."
    yield Table(rows, note if figures.profile else "The workers ran none of your own code.")


def tables(figures: Figures) -> list[Table]:
    return [*_slowest(figures), _sent(figures), *_profile(figures)]
