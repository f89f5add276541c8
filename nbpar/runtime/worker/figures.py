"""This module is a worker's matplotlib backend. No window opens, and figures go to the cell."""

import traceback
from typing import Any

from matplotlib._pylab_helpers import Gcf
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg

from nbpar.runtime.common.state import STATE
from . import forwarding


def show(*_: Any, **__: Any) -> None:
    try:
        for manager in Gcf.get_all_fig_managers():
            if manager.canvas.figure.axes:
                forwarding.display(manager.canvas.figure)
    finally:
        Gcf.destroy_all()


class FigureManager(FigureManagerBase):  # type: ignore[misc]
    """This sends a figure to the kernel in place of opening a window."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: This has the code and the line of each call that led to the figure.
        self.opened_by = [(frame.f_code, line) for frame, line in traceback.walk_stack(None)]
        STATE.run.after_item.append(show)  # The inline backend also shows figures after a cell.

    def show(self) -> None:
        forwarding.display(self.canvas.figure)
        Gcf.destroy(self)


class FigureCanvas(FigureCanvasAgg):  # type: ignore[misc]
    """This is the class that matplotlib looks for in a backend's module."""

    manager_class = FigureManager
