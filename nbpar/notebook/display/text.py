"""This module words a view as text. That is what a saved notebook keeps of a live dashboard."""

from .rows import capped
from .view import HEADINGS, View

_COLUMNS = "{name:<21.20}{state:<10}{cpu:>5}{private:>10}{shared:>10}{gpu}{fds:>17}  {item}"


def as_text(view: View, most: int = 16) -> str:
    lines = [f"{view['title']}: {view['status']} (snapshot taken {view['taken']})"]
    for gauge in view["gauges"]:
        detail = gauge["detail"] and f" ({gauge['detail']})"
        lines.append(f"{gauge['label']:<10}{gauge['text']}{detail}")
    lines += [f"Warning: {text}" for text in view["warnings"]]
    for row in [{**HEADINGS, "depth": 0}, *capped(view["rows"], most)]:
        if row.get("heading"):
            lines.append(f"{row['name']}: {row['item']}")
            continue
        item = row["item"] if len(row["item"]) <= 40 else f"{row['item'][:11]}…{row['item'][-28:]}"
        name = "  " * row["depth"] + row["name"]
        gpu = f"{row['gpu']:>12}" if view["has_gpu"] else ""
        lines.append(_COLUMNS.format_map(row | {"name": name, "item": item, "gpu": gpu}).rstrip())
        lines += [f"  {row['line']}"] if row.get("line") else []
    if view["live"]:
        lines += ["In progress:", *(f"  {line}" for line in view["live"][:most])]
    return "\n".join([*lines, *filter(None, [view["sent_summary"]])])
