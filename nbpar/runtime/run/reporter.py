"""Where a run's output and progress go. This one is for terminals; the notebook has its own."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbpar import units
from nbpar.runtime.monitor import monitor

if TYPE_CHECKING:
    from .run import Run

#: Shorter runs show no progress.
SHOW_AFTER = 1.0
REFRESH = 0.3


def progress_line(run: Run) -> str:
    elapsed = run.elapsed
    total = "" if run.total is None else f"/{run.total:,}"
    parts = [
        f"{run.done:,}{total} {'ranks done' if run.ranked else 'items'}",
        units.duration(elapsed),
    ]
    if (left := run.seconds_left) is not None:
        parts.append(f"about {units.duration(left)} left")
    return f"nbpar: {', '.join(parts)}"


class Reporter:
    """Every method is called from the thread that drives the run."""

    def __init__(self, *, quiet: bool) -> None:
        self.quiet = quiet
        self._due = time.monotonic() + SHOW_AFTER
        self._width = 0
        self._told: set[object] = set()

    def write(self, stream: str, text: str) -> None:
        """Whole lines for "stdout" or "stderr"."""
        self._erase()
        if target := getattr(sys, stream):
            encoding = getattr(target, "encoding", None) or "utf-8"
            target.write(text.encode(encoding, "replace").decode(encoding))

    def display(self, label: str, data: dict[str, Any], metadata: dict[str, Any]) -> None:
        self.write(
            "stdout", "".join(f"{label}{s}\n" for s in data.get("text/plain", "").splitlines())
        )

    def admits(self) -> bool:
        """Whether there is room for a line that another route, such as logging, will print."""
        self._erase()
        return True

    def hint(self, text: str) -> None:
        if not self.quiet:
            self.write("stderr", f"nbpar: {text}\n")

    def place(self, filename: str) -> str:
        """What the user calls a file of code."""
        return os.path.basename(filename)

    def tick(self, run: Run) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + REFRESH
            self.refresh(run)

    def refresh(self, run: Run) -> None:
        if sys.stdout:
            sys.stdout.flush()
        for topic, text in monitor.MONITOR.warnings.items():
            if topic not in self._told:
                self._told.add(topic)
                self.hint(text)
        if not self.quiet and sys.stderr and sys.stderr.isatty():
            line = " | ".join([progress_line(run), *run.unfinished_lines()[:1]])
            line = line[: shutil.get_terminal_size().columns - 1]
            print(f"\r{line:{self._width}}", end="", file=sys.stderr, flush=True)
            self._width = len(line)

    def finish(self, run: Run, *, failed: bool) -> None:
        self._erase()

    def _erase(self) -> None:
        if self._width:
            print(f"\r{'':{self._width}}\r", end="", file=sys.stderr, flush=True)
            self._width = 0


#: Each may offer a reporter that suits the surroundings better than the plain one.
offers: list[Callable[[bool, bool], Reporter | None]] = []


def choose(*, quiet: bool, background: bool = False) -> Reporter:
    """A ``background`` run has a thread of its own, and the caller carries on."""
    offered = next(filter(None, (offer(quiet, background) for offer in offers)), None)
    return offered or Reporter(quiet=quiet or background)
