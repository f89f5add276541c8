"""A worker's matplotlib backend: no window opens, and figures appear in the cell."""

from __future__ import annotations

from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from . import forwarding


def show(*_: Any, **__: Any) -> None:
    try:
        for manager in Gcf.get_all_fig_managers():
            if manager.canvas.figure.axes:
                forwarding.display(manager.canvas.figure)
    finally:
        Gcf.destroy_all()


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        forwarding.after_item.append(show)  # as the inline backend does after a cell

    def show(self) -> None:
        forwarding.display(self.canvas.figure)
        Gcf.destroy(self)


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    manager_class = FigureManager
