"""This module shows a job's output, dashboard and failure under the cell that started it.

ipykernel's versions differ on which cell a thread's output goes to, and a later cell may be
capturing all output. So every message is sent straight to the front end, as a reply to that cell.
"""

import contextlib
import copy
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from nbpar.runtime.common.protocol import Display
from nbpar.runtime.common.user_frames import text_of
from nbpar.runtime.run.reporter import REFRESH
from nbpar.runtime.run.run import Run
from .clearing import watcher_of
from .dashboard import Dashboard, remark_of
from .reporter import RichReporter
from .totals import Counters, Totals
from .view import ViewBuilder

#: The widget sends this on the kernel's control channel, which is read even while a cell runs.
_CANCEL_REQUEST = "nbpar_cancel_request"
_TO_DEBUG = "To use %debug on this error, first call the job's result()."
#: By the marker of its dashboard, this has the reporter of each job.
_reporters: weakref.WeakValueDictionary[str, "JobReporter"] = weakref.WeakValueDictionary()


def _on_cancel_request(_stream: Any, _identity: Any, message: dict[str, Any]) -> None:
    if reporter := _reporters.get(str(message["content"].get("marker"))):
        reporter.cancel()


class JobReporter(RichReporter):
    """This is made in the cell's thread, and from `start_job` on is used in the job's."""

    def __init__(self, shell: Any, *, quiet: bool) -> None:
        super().__init__(shell, quiet=quiet)
        self._parent = shell.get_parent().get("header", {})
        self._dashboard: Dashboard | None = None
        self._views = ViewBuilder()
        self._cancel: Callable[[], None] | None = None
        self._line, self._has_ended = "", False

    def _send(self, kind: str, content: dict[str, Any], parent: Any = None) -> None:
        kernel, parent = self.shell.kernel, parent or self._parent
        watcher_of(kernel.session).send_unwatched(kernel.iopub_socket, kind, content, parent)

    def _emit(self, parts: list[tuple[str, str]]) -> None:
        for stream, text in parts:
            self._send("stream", {"name": stream, "text": text})

    def _publish(self, shown: Display, parent: Any = None) -> None:
        kind = "update_display_data" if shown.update else "display_data"
        transient = {"display_id": shown.display_id} if shown.display_id else {}
        self._send(
            kind, {"data": shown.data, "metadata": shown.metadata, "transient": transient}, parent
        )

    def show_warning(self, text: str, category: type[Warning], file: str, line: int) -> None:
        if getattr(warnings.showwarning, "__module__", "") == warnings.WarningMessage.__module__:
            self._emit([("stderr", warnings.formatwarning(text, category, file, line))])
        else:  # The user sends warnings somewhere else, such as to a log.
            super().show_warning(text, category, file, line)

    def hint(self, text: str) -> None:
        if not self.quiet:
            self._publish(remark_of(f"nbpar: {text}"))

    def start_job(self, run: Run, cancel: Callable[[], None]) -> None:
        sys.stdout.flush()  # What the cell has printed so far comes before the job's output.
        if self.quiet:
            return
        self._cancel, self._dashboard = cancel, Dashboard(self._publish)
        self._dashboard.show(self._views.of_job(run))
        self._dashboard.on_button(self.cancel)
        _reporters[self._dashboard.marker] = self
        self.shell.kernel.control_handlers[_CANCEL_REQUEST] = _on_cancel_request
        self.shell.events.register("post_run_cell", self._after_cell)
        self.refresh_in(REFRESH)

    def cancel(self) -> None:
        if cancel := self._cancel:
            cancel()

    def refresh(self, run: Run) -> None:
        super().refresh(run)
        if self._dashboard:
            self._dashboard.show(self._views.of_job(run))

    def finish(self, run: Run, *, failed: bool) -> None:
        super().finish(run, failed=failed)
        self._cancel = None
        if self._dashboard:
            since = Counters(Counters.of(run).when - run.elapsed)
            line = Totals().plus(run, since, run.elapsed, "stopped" * failed).line()
            self._dashboard.collapse(line)
            self._line = line

    def _after_cell(self, _: object) -> None:
        """Send the last line again. nbconvert takes only the messages of the cell that is running."""
        if self._has_ended and self._dashboard:
            self._publish(self._dashboard.text_as_update(), self.shell.get_parent().get("header"))
            # IPython may be going through its list of callbacks, so that list must stay as it is.
            callbacks = self.shell.events.callbacks
            callbacks["post_run_cell"] = [
                c for c in callbacks["post_run_cell"] if c != self._after_cell
            ]

    @contextlib.contextmanager
    def waiting_for_job(self) -> Iterator[None]:
        """Count only the job's own cell, which would show a failure twice."""
        is_own_cell = self.shell.get_parent().get("header", {}) == self._parent
        with super().waiting_for_job() if is_own_cell else contextlib.nullcontext():
            yield

    def end_job(self, error: BaseException | None) -> None:
        super().end_job(error)
        self._has_ended = True

    def show_failure(self, error: BaseException) -> None:
        formatter = copy.copy(self.shell.InteractiveTB)  # It keeps the traceback, for `%debug`.
        lines = formatter.structured_traceback(type(error), error, error.__traceback__, 0)
        name, text = type(error).__name__, text_of(error)
        self._send("error", {"ename": name, "evalue": text, "traceback": [*lines, _TO_DEBUG]})
        if self._dashboard:  # nbconvert keeps only this line.
            self._dashboard.collapse(f"{self._line} · {name}: {' '.join(text.split())[:200]}")
