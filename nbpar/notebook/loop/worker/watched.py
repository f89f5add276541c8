"""This module records what an iteration does to the objects that it is allowed to change."""

import time
from collections.abc import Callable
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.tracking import object_state
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.snapshot import Snapshot


class Watched:
    """This watches an item, or a worker's copies, for the length of one iteration.

    The kernel has the objects of ``paths`` too, and will be told to change them in the same way.
    """

    def __init__(
        self, label: str, roots: Callable[[], list[Any]], paths: ObjectPaths, shared: ObjectPaths
    ) -> None:
        self.label, self.roots, self.paths, self._shared = label, roots, paths, shared
        began = time.perf_counter()
        self._first = self._latest = self._snapshot()
        #: The watching has taken this long so far.
        self.seconds = time.perf_counter() - began

    def _snapshot(self) -> Snapshot:
        snapshot = Snapshot(self._shared)
        for root in self.roots():
            snapshot.add(self.label, root)
        return snapshot

    def patches(self, *, is_last: bool) -> list[object_state.Patch]:
        """Return what has been done since the last call."""
        began = time.perf_counter()
        found = {id(change.obj): change.obj for change in self._latest.changes(caches=True)}
        patches = []
        # What the iteration itself put there travels whole.
        for key in (key for key in found if key in self._first.seen):
            patch = object_state.capture(found[key])
            if patch is None or key not in self.paths:
                problem = f"it changes a {type(found[key]).__name__} inside {self.label}"
                raise CannotSplit(problem, "Work on a copy of it.")
            patches.append(patch)
        if found and not is_last:
            self._latest = self._snapshot()
        self.seconds += time.perf_counter() - began
        return patches

    def start_again(self) -> None:
        """Forget the changes, which have been undone."""
        self._latest = self._first
        if self._first.changes():
            raise CannotSplit(f"a failed iteration's changes to {self.label} cannot be undone")
