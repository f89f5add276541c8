"""These reporters show a run's output and progress in IPython."""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

from ipykernel.iostream import OutStream
from IPython import get_ipython
from IPython.display import display

from nbpar import units
from nbpar.runtime.common import background
from nbpar.runtime.run.reporter import Reporter
from nbpar.runtime.run.run import Run
from .background_dashboard import BackgroundDashboard
from .dashboard import Dashboard, remark
from .rate_limit import OutputLimiter, TokenBucket
from .text import summary
from .view import ViewBuilder

_MANY_ITEMS = 20


class ShellReporter(Reporter):
    """This is the reporter for terminal IPython. It names code by its cell."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self.shell = shell

    def file_label(self, filename: str) -> str:
        label = getattr(self.shell.compile, "format_code_name", lambda _: None)(filename)
        return " ".join(label) if label else super().file_label(filename)


class KernelReporter(ShellReporter):
    """This reports on a run in a cell's own thread. It has a dashboard, and limits the output."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(shell, quiet=quiet)
        self._limiter = OutputLimiter()
        self._displays = TokenBucket(200, 2)
        self._hidden_displays = 0
        self._dashboard: Dashboard | None = None
        self._view = ViewBuilder()
        self._warnings: list[str] = []

    def write(self, stream: str, text: str) -> None:
        self._emit(self._limiter.filter(stream, text))

    def has_room(self) -> bool:
        return self._limiter.admits()

    def hint(self, text: str) -> None:
        if self.quiet:
            return
        if isinstance(sys.stderr, OutStream):
            self._in_cell(remark, f"nbpar: {text}")
        else:  # The user has redirected it.
            self._emit([("stderr", f"nbpar: {text}\n")])

    def display(self, label: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        if data.keys() == {"text/plain"}:
            super().display(label, data, metadata)
        elif self._displays.available():
            self._displays.spend(1)
            self._emit([("stdout", f"{label.strip()}\n")])
            display(data, metadata=metadata, raw=True)
        else:
            self._hidden_displays += 1

    def refresh(self, run: Run) -> None:
        if not self.quiet:
            self._dashboard = self._dashboard or Dashboard()
            self._dashboard.show(view := self._view.of_runs([run]))
            self._warnings = view["warnings"]

    def finish(self, run: Run, *, failed: bool) -> None:
        self._emit(self._limiter.flush())
        if hidden := self._hidden_displays:
            self._emit([("stderr", f"nbpar: {units.count(hidden, 'display')} left out.\n")])
        if self._dashboard:
            self._dashboard.collapse(summary(run, failed=failed))
        # Repeat the warnings, which vanish with the widget. In a short run they only show start-up.
        for text in self._warnings if run.done >= _MANY_ITEMS else ():
            self.hint(f"the widget's last warning was: {text}")

    def _emit(self, parts: list[tuple[str, str]]) -> None:
        for stream, text in parts:
            self._in_cell(getattr(sys, stream).write, text)

    def _in_cell(self, show: Callable[..., object], *args: Any) -> None:
        show(*args)


class ThreadReporter(KernelReporter):
    """This reports from a user's thread in text only, as ipykernel's versions differ on more."""

    def display(self, label: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        Reporter.display(self, label, data, metadata)

    def refresh(self, run: Run) -> None:
        self._emit(self._limiter.filter("stdout", ""))


class BackgroundReporter(ThreadReporter):
    """This is the reporter for a background run. It writes to the cell that last used the run."""

    def display(self, label: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self._in_cell(KernelReporter.display, self, label, data, metadata)

    def _in_cell(self, show: Callable[..., object], *args: Any) -> None:
        background.CELL.context.copy().run(show, *args)


_ensure_background_dashboard = functools.cache(BackgroundDashboard)


def for_notebook(quiet: bool, in_background: bool) -> Reporter | None:
    if (shell := get_ipython()) is None:
        return None
    if not hasattr(shell, "kernel"):
        return ShellReporter(shell, quiet=quiet or in_background)
    if in_background:
        _ensure_background_dashboard(shell)
        background.tick()
        return BackgroundReporter(shell, quiet=quiet)
    is_cell = threading.current_thread() is threading.main_thread()
    return (KernelReporter if is_cell else ThreadReporter)(shell, quiet=quiet)
