"""This module chooses the reporter for a run in IPython."""

import functools

from ipykernel.zmqshell import ZMQInteractiveShell
from IPython import get_ipython

from nbpar.runtime.common import background
from nbpar.runtime.run.reporter import Reporter
from .background_dashboard import BackgroundDashboard
from .job_reporter import JobReporter
from .reporter import BackgroundReporter, CellReporter, ShellReporter, TextReporter, in_cell_thread

_ensure_background_dashboard = functools.cache(BackgroundDashboard)


def for_notebook(quiet: bool, in_background: bool, as_job: bool) -> Reporter | None:
    if (shell := get_ipython()) is None:
        return None
    if not isinstance(shell, ZMQInteractiveShell):
        return ShellReporter(shell, quiet=quiet or in_background)
    if in_background:
        _ensure_background_dashboard(shell)
        background.tick()
        return BackgroundReporter(shell, quiet=quiet)
    if not in_cell_thread():
        return TextReporter(shell, quiet=quiet)
    return (JobReporter if as_job else CellReporter)(shell, quiet=quiet)
