"""These reporters show a run's output and progress in IPython."""

import functools
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from ipykernel.iostream import OutStream

from nbpar import units
from nbpar.notebook.history import cell_label
from nbpar.runtime.common import background
from nbpar.runtime.common.protocol import Display
from nbpar.runtime.run.reporter import Reporter
from nbpar.runtime.run.run import Run
from .cell_dashboard import CellDashboard
from .dashboard import publish, remark_of
from .rate_limit import DisplayLimiter, OutputLimiter

_MANY_ITEMS = 20


class ShellReporter(Reporter):
    """This is the reporter for terminal IPython. It names code by its cell."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(quiet=quiet)
        self.shell = shell

    def file_label(self, filename: str) -> str:
        return cell_label(self.shell, filename) or super().file_label(filename)


class TextReporter(ShellReporter):
    """This limits a run's output in a kernel. It has no dashboard, and shows displays as text.

    It serves a user's thread as it is, because ipykernel's versions differ on anything more there.
    """

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(shell, quiet=quiet)
        self._limiter = OutputLimiter()

    def write(self, stream: str, text: str) -> None:
        self._emit(self._limiter.filter(stream, text))

    def has_room(self) -> bool:
        return self._limiter.admits()

    def hint(self, text: str) -> None:
        if self.quiet:
            return
        if isinstance(sys.stderr, OutStream):
            self._publish(remark_of(f"nbpar: {text}"))
        else:  # The user has redirected it.
            self._emit([("stderr", f"nbpar: {text}\n")])

    def refresh(self, run: Run) -> None:
        self._emit(self._limiter.filter("stdout", ""))

    def finish(self, run: Run, *, failed: bool) -> None:
        self._emit(self._limiter.flush())

    def _emit(self, parts: list[tuple[str, str]]) -> None:
        for stream, text in parts:
            self._in_cell(getattr(sys, stream).write, text)

    def _publish(self, shown: Display) -> None:
        self._in_cell(publish, shown)

    def _in_cell(self, show: Callable[..., object], *args: Any) -> None:
        show(*args)


class RichReporter(TextReporter):
    """This also shows the workers' displays as they are."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(shell, quiet=quiet)
        self._displays = DisplayLimiter()

    def display(self, label: str, shown: Display) -> None:
        if shown.data.keys() == {"text/plain"} and not shown.display_id:
            super().display(label, shown)
        elif self._displays.admits(shown):
            if not shown.update:
                self._emit([("stdout", f"{label.strip()}\n")])
            self._publish(shown)

    def refresh(self, run: Run) -> None:
        super().refresh(run)
        for shown in self._displays.take_updates():
            self._publish(shown)

    def finish(self, run: Run, *, failed: bool) -> None:
        super().finish(run, failed=failed)
        for shown in self._displays.take_updates():
            self._publish(shown)
        if dropped := self._displays.dropped:
            self._emit([("stderr", f"nbpar: {units.count(dropped, 'display')} left out.\n")])


def in_cell_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class CellReporter(RichReporter):
    """This reports on a run in a cell's own thread. The cell's runs share a dashboard."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(shell, quiet=quiet)
        self._cell = _cell_dashboard(shell)
        self._warnings: list[str] = []

    def hint(self, text: str) -> None:
        if not self.quiet and self._cell.is_new(text):
            super().hint(text)

    def withdraw(self) -> None:
        self._cell.withdraw_last_run()

    def conclude(self, text: str) -> None:
        super().hint(f"{text} {self._cell.withdraw_last_run()}".rstrip())

    def tick(self, run: Run) -> None:
        # Another thread may read from an imap, or free it.
        if not self.quiet and in_cell_thread() and (view := self._cell.tick(run)):
            self._warnings = view["warnings"]
        super().tick(run)

    def finish(self, run: Run, *, failed: bool) -> None:
        super().finish(run, failed=failed)
        self._cell.finish(run, failed=failed)
        # Repeat the warnings, which vanish with the widget. In a short run they only show start-up.
        for text in self._warnings if run.done >= _MANY_ITEMS else ():
            if self._cell.is_new(re.sub(r"[\d.,]+ \w+", "", text)):
                super().hint(f"the widget's last warning was: {text}")


class BackgroundReporter(RichReporter):
    """This is the reporter for a background run. It writes to the cell that last used the run."""

    def _in_cell(self, show: Callable[..., object], *args: Any) -> None:
        background.CELL.context.copy().run(show, *args)


_cell_dashboard = functools.cache(CellDashboard)
