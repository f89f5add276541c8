"""A cell has one dashboard for the runs in its own thread, and they leave one line between them.

The dashboard opens for a run that goes on for a second. Shorter runs only add to the line, which
appears once they have taken a second together. An `imap` can outlive its cell. It then counts as
paused there, and joins each later cell that reads from it.
"""

import time
import weakref
from typing import Any

from nbpar import units
from nbpar.runtime.run import reporter
from nbpar.runtime.run.run import Run
from .dashboard import TEXT_INTERVAL, Dashboard
from .totals import Counters, Totals
from .view import View, ViewBuilder


class CellDashboard:
    """This is the dashboard of whichever cell is running."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        #: The runs that an earlier cell has left unfinished.
        self._paused: weakref.WeakSet[Run] = weakref.WeakSet()
        self._reset(None)
        shell.events.register("post_run_cell", self._after_cell)

    def _reset(self, request: str | None) -> None:
        self._request = request
        self._dashboard: Dashboard | None = None
        self._views = ViewBuilder()
        #: The runs that are going on, each with its counters when it joined this cell.
        self._runs: dict[Run, Counters] = {}
        self._totals = self._totals_before_last = self._last = Totals()
        self._shown: Run | None = None
        self._said: set[str] = set()
        self._counted_until = self._view_due = self._line_due = 0.0

    @property
    def _is_open(self) -> bool:
        return bool(self._dashboard and self._dashboard.is_open)

    def _follow_request(self) -> None:
        """Start afresh for a new request. A widget's callback is one that no cell event ends."""
        request = self._shell.get_parent().get("header", {}).get("msg_id")
        if request != self._request:
            self._after_cell(None)
            self._request = request

    def is_new(self, hint: str) -> bool:
        """Return whether this is the first time in the cell that a hint is given."""
        self._follow_request()
        is_new = hint not in self._said
        self._said.add(hint)
        return is_new

    def tick(self, run: Run) -> View | None:
        """Note that a run is going on. If it is time to draw a view, do so and return it."""
        now = time.monotonic()
        if run not in self._runs:
            self._follow_request()
            since = Counters.of(run) if run in self._paused else Counters(now - run.elapsed)
            if not self._runs:
                self._counted_until = since.when
            self._runs[run] = since
        if self._dashboard and self._is_open:
            self._dashboard.restore()
        if now < self._view_due or now < self._runs[run].when + reporter.SHOW_AFTER:
            return None
        self._view_due, self._shown = now + reporter.REFRESH, run
        self._dashboard = self._dashboard or Dashboard()
        self._dashboard.show(view := self._views.of_runs([run]))
        return view

    def finish(self, run: Run, *, failed: bool) -> None:
        if run not in self._runs:
            return
        self._count(run, "stopped" * failed)
        is_due = not self._is_open and time.monotonic() >= self._line_due
        if is_due or run is self._shown:
            self._show_line()

    def withdraw_last_run(self) -> str:
        """Take the latest run out of the line, and return its figures if it was a long one."""
        last, self._last, self._totals = self._last, Totals(), self._totals_before_last
        if not self._runs:
            self._show_line()
        figures = ", ".join([units.duration(last.seconds), *last.figures()])
        return f"({figures})" if last.runs and last.seconds >= reporter.SHOW_AFTER else ""

    def _count(self, run: Run, ending: str) -> None:
        since, now = self._runs.pop(run), time.monotonic()
        if run in self._paused and run.done == since.done and not self._is_open:
            return  # This cell has only closed it, or read results that were ready.
        seconds, self._counted_until = now - self._counted_until, now
        self._totals_before_last = self._totals
        self._totals = self._totals.plus(run, since, seconds, ending)
        self._last = Totals().plus(run, since, now - since.when, ending)

    def _show_line(self) -> None:
        totals = self._totals
        if totals.runs and totals.seconds >= reporter.SHOW_AFTER:
            self._dashboard = self._dashboard or Dashboard()
            self._dashboard.collapse(totals.line())
            self._line_due = time.monotonic() + TEXT_INTERVAL
        elif self._dashboard:
            self._dashboard.collapse("")
        self._view_due, self._shown = 0.0, None

    def _after_cell(self, _: object) -> None:
        unfinished = list(self._runs)
        for run in unfinished:
            self._count(run, "paused")
        self._paused.update(unfinished)
        # A finished run's line is the user's to erase.
        if self._dashboard and (self._is_open or not self._dashboard.is_erased()):
            self._show_line()
        self._reset(None)
