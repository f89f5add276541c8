"""`%nbpar top` is a dashboard that goes on updating while other cells run."""

import contextvars
from collections.abc import Callable

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython import get_ipython

from nbpar.runtime.monitor.monitor import MONITOR
from . import view
from .dashboard import Dashboard
from .text import as_text

_open: list[tuple[Dashboard, Callable[[], None]]] = []


def show() -> str:
    """Open the dashboard, or return it as text where there is no front end to update."""
    close()
    MONITOR.stats(exact=True)
    if not isinstance(get_ipython(), ZMQInteractiveShell):
        return as_text(view.of_everything(), 300)
    dashboard = Dashboard()
    dashboard.show(view.of_everything())
    dashboard.on_button(close)
    # ipykernel 7.0 looks the sending cell up in a context variable, which a new thread lacks.
    context = contextvars.copy_context()

    def update() -> None:
        context.run(dashboard.update_widget, view.of_everything())

    _open.append((dashboard, update))
    MONITOR.viewers.append(update)
    MONITOR.start()
    return ""


def close() -> None:
    while _open:
        dashboard, update = _open.pop()
        MONITOR.viewers.remove(update)
        dashboard.collapse("nbpar top: closed")
