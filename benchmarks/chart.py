"""This module draws a chart of every tool's time on every case."""

from __future__ import annotations

from cases import CASES
from matplotlib.figure import Figure
from measure import Figures
from peers import Medians

from tools import FORKING, PEERS

_COLUMNS = 3


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def draw(medians: Medians, path: str) -> None:
    tools = ["nbpar", *PEERS]
    names = [name for name in CASES if medians.get(name, {}).keys() >= set(tools)]
    rows = max(1, -(-len(names) // _COLUMNS))
    figure = Figure((11, 2.3 * rows + 0.4), layout="constrained")
    figure.suptitle("Median time, 4 workers; shorter is better. Pale bars fork the kernel.")
    for at, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, _COLUMNS, at)
        found = [medians[name][tool] for tool in tools]
        times = [f.seconds if isinstance(f, Figures) else 0 for f in found]
        colours = ["#d95f02", *("#cbd5df" if tool in FORKING else "#64788c" for tool in PEERS)]
        labels = [_duration(f.seconds) if isinstance(f, Figures) else f for f in found]
        axes.bar_label(axes.barh(tools, times, color=colours), labels, padding=3, fontsize=9)
        axes.set_title(CASES[name].title, fontsize=10, fontweight="bold", loc="left")
        axes.set(xticks=[], xlim=(0, 1.25 * max(times)))
        axes.tick_params(length=0, labelsize=9)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, dpi=100)
