"""This module shows a report as text."""

import textwrap

from . import tables
from .figures import Figures

_WIDTH, _COLUMNS = 88, 72
_MARKS = {"starting": "s", "sending": ">", "computing": "#", "returning": "<", "waiting": "."}


def _table(table: tables.Table) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*table.rows, strict=True)]
    lines = []
    for name, *cells in table.rows:
        lines.append(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]).rstrip()
        )
    return ["", *lines, *textwrap.wrap(table.note, _WIDTH)]


def as_text(figures: Figures, sentence: str) -> str:
    lines = [tables.heading(figures), sentence, ""]
    for number, lane in enumerate(figures.lanes):
        marks = "".join(map(_MARKS.__getitem__, tables.columns(lane, figures.seconds, _COLUMNS)))
        lines.append(f"{tables.lane_name(figures, number):<11}|{marks}|")
    lines += ["", "The average worker's time"]
    lines += [f"  {_MARKS[name]} {name:<10}{text}" for name, text in tables.shares(figures).items()]
    return "\n".join(lines + [line for table in tables.tables(figures) for line in _table(table)])
