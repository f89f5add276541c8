"""This module notices files that finished iterations used, and that have changed since they stopped.

Such an iteration is computed again: its input may be new, or the cell may have deleted its output.
"""

import os

from nbpar.notebook.loop.iteration_log import ChunkResult
from nbpar.runtime.sync.staleness import Stamp, stamp


def _stamp(path: str) -> Stamp:
    return stamp(path) if os.path.isfile(path) else None  # A folder changes with every new file.


class WorkerFiles:
    """This gives, for each file, the iterations of the chunks that opened it."""

    def __init__(self) -> None:
        self._users: dict[str, list[range]] = {}
        self._stamps: dict[str, Stamp] = {}

    def note_chunk(self, start: int, result: ChunkResult) -> None:
        for path in {path for path, _, _ in result.opened}:
            self._users.setdefault(path, []).append(range(start, start + result.done))

    def note_stop(self) -> None:
        self._stamps = {path: _stamp(path) for path in self._users}

    def take_changed(self) -> dict[str, list[range]]:
        """Return the files that differ from when the loop stopped, and forget who used them."""
        changed = [path for path, stamp in self._stamps.items() if _stamp(path) != stamp]
        return {path: self._users.pop(path) for path in changed if path in self._users}
