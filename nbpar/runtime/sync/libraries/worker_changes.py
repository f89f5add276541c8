"""This module keeps the library settings that one run changes in a worker from the next run.

An assignment is undone. What a call did may not all be visible, so that worker is replaced.
"""

import contextlib
import sys
from collections.abc import Container
from typing import Any

from nbpar.runtime.common.quiet import quietly
from .effects import Effect, Form
from .paths import Path
from .places import Assigned
from .snapshot import TargetSnapshot
from .targets import target_of


class WorkerChanges:
    """This watches the targets of the statements that the code of the current run may execute."""

    def __init__(self) -> None:
        self._waiting: list[tuple[Effect, Path]] = []
        #: A snapshot lasts from run to run for as long as nothing in it changes.
        self._snapshots: dict[tuple[Effect, Path], TargetSnapshot | None] = {}
        self.watched: list[TargetSnapshot] = []
        self._is_certain = False

    def begin_run(self, statements: list[tuple[Effect, Path]], *, is_certain: bool) -> None:
        """With ``is_certain``, the statements are in the run's code, and not merely in some cell."""
        self._snapshots = {s: self._snapshots[s] for s in statements if s in self._snapshots}
        self._waiting, self.watched, self._is_certain = list(statements), [], is_certain
        self.catch_up(sys.modules)

    def catch_up(self, imported: Container[str]) -> None:
        """Start to watch the statements that start at these newly imported modules."""
        due = [entry for entry in self._waiting if entry[1].module in imported]
        self._waiting = [entry for entry in self._waiting if entry not in due]
        for entry in due:
            with contextlib.suppress(Exception), quietly():  # The statement itself would fail.
                snapshot = self._snapshots.get(entry)
                if entry not in self._snapshots or (snapshot and snapshot.watch.has_changed()):
                    self._snapshots[entry] = None
                    target = target_of(*entry)
                    snapshot = self._snapshots[entry] = target and TargetSnapshot(target)
                self.watched += [snapshot] if snapshot else []

    def end_run(self) -> bool:
        """Undo what can be undone, and return whether the worker is as it was."""
        watched, self.watched, self._waiting = self.watched, [], []
        try:
            return all([self._restore(snapshot) for snapshot in reversed(watched)])  # noqa: C419
        except Exception:
            return False

    def _restore(self, snapshot: TargetSnapshot) -> bool:
        with quietly():
            if not snapshot.watch.has_changed(only_values=True):
                hidden = (part.may_be_hidden for part in snapshot.descriptions.values())
                return not (self._is_certain and any(hidden))
            if snapshot.target.form is not Form.ASSIGNS:
                return False
            old: Any = snapshot.values[0][1]
            Assigned(snapshot.target.path).write(old)
            return not snapshot.watch.has_changed(only_values=True)
