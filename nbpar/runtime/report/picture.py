"""This module shows a report as HTML that needs no kernel, script or style sheet.

JupyterLab strips all of those, and SVG too, from a notebook that it does not trust. So the picture
is made of plain boxes. The text takes the page's own colour, and the boxes suit light and dark pages.
"""

import html
import itertools
import re

from nbpar.units import precise_duration as duration
from . import tables
from .figures import Figures

_COLOURS = {
    "starting": "#9c6ade",
    "sending": "#e69f00",
    "computing": "#2f80d0",
    "returning": "#2bb58a",
    "waiting": "rgba(128, 128, 128, 0.2)",
}
#: A lane has at most this many columns, and all the lanes together about this many.
_COLUMNS, _ALL_COLUMNS = 300, 4000


def _markup(text: str, figures: Figures) -> str:
    """Escape a text, and show what is between backticks as code, except in an item's own name."""
    markup = html.escape(text)
    for name in (html.escape(item.name) for item in figures.slowest):
        markup = markup.replace(name, name.replace("`", "&#96;"))
    return re.sub("`([^`]+)`", r"<code>\1</code>", markup)


def _div(content: str, style: str, more: str = "") -> str:
    return f'<div style="{style}"{more}>{content}</div>'


def _beside(label: str, content: str) -> str:
    return _div(label, "float: left; width: 76px") + _div(content, "margin-left: 76px")


def _lanes(figures: Figures) -> str:
    count, lanes = max(60, min(_COLUMNS, _ALL_COLUMNS // figures.workers)), []
    for number, lane in enumerate(figures.lanes):
        boxes = []
        for name, group in itertools.groupby(tables.columns(lane, figures.seconds, count)):
            width = int(1e5 * len(list(group)) / count) / 1e3
            style = (
                f"float: left; height: 14px; width: {width}%; background-color: {_COLOURS[name]}"
            )
            boxes.append(_div("", style, f' title="{name}"'))
        bar = _div("".join(boxes), "height: 14px; overflow: hidden")
        row = _beside(tables.lane_name(figures, number), bar)
        lanes.append(_div(row, "height: 17px; line-height: 14px", ' class="nbpar-lane"'))
    axis = _beside("", "0" + _div(duration(figures.seconds), "float: right"))
    return "".join(lanes) + _div(axis, "font-size: 11px")


def _legend(figures: Figures) -> str:
    entries = []
    for name, text in tables.shares(figures).items():
        style = (
            f"display: inline-block; width: 10px; height: 10px; background-color: {_COLOURS[name]}"
        )
        entries.append(
            _div(f"{_div('', style)} {name} {text}", "display: inline-block; margin-right: 16px")
        )
    return _div("".join(entries), "margin-top: 4px", ' title="The time of the average worker"')


def _table(table: tables.Table, figures: Figures) -> str:
    rows = []
    for number, cells in enumerate(table.rows):
        tag, sides = "td" if number else "th", ["left"] + ["right"] * len(cells)
        pairs = zip(sides, (_markup(cell, figures) for cell in cells), strict=False)
        style = "padding: 2px 8px; text-align:"
        rows.append(
            "".join(f'<{tag} style="{style} {side}">{text}</{tag}>' for side, text in pairs)
        )
    head, body = f"<tr>{rows[0]}</tr>", "".join(f"<tr>{row}</tr>" for row in rows[1:])
    style = "width: 100%; margin: 12px 0 2px 0; table-layout: auto"
    markup = f'<table style="{style}"><thead>{head}</thead><tbody>{body}</tbody></table>'
    return markup + _div(_markup(table.note, figures), "font-size: 12px; padding: 0 8px")


def as_html(figures: Figures, sentence: str) -> str:
    parts = [
        _div(_markup(tables.heading(figures), figures), "font-weight: bold"),
        _div(_markup(sentence, figures), "margin: 4px 0 10px 0"),
        _lanes(figures),
        _legend(figures),
        *(_table(table, figures) for table in tables.tables(figures)),
    ]
    classes = ' class="nbpar-report tex2jax_ignore mathjax_ignore"'
    return _div("".join(parts), "max-width: 860px; font-size: 13px", classes)
