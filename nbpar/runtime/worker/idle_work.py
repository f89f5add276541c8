"""This module has what a worker does between runs, when the kernel is not waiting for it."""

import contextlib
import gc
import importlib
import sys

from nbpar import system
from nbpar.runtime.common.protocol import Notice
from nbpar.runtime.common.status_page import StatusPage
from nbpar.runtime.held.worker_store import HeldValues
from nbpar.transfer.memory.mappings import live_mappings
from .preparation import Preparation
from .shrinking import Shrinker

#: A worker that has had work imports ahead only once it has been idle for this many seconds.
_IMPORT_PAUSE = 0.25


class IdleWork:
    """This cleans a worker after a run, and acts on the kernel's notices."""

    def __init__(
        self,
        channel: system.Channel,
        status: StatusPage,
        preparation: Preparation,
        held: HeldValues,
        shrinker: Shrinker,
    ) -> None:
        self._channel, self._status, self._preparation = channel, status, preparation
        self._held, self._shrinker = held, shrinker
        self._to_import: list[str] = []

    def tidy_up(self) -> None:
        self._preparation.tidy_up()
        self._held.tidy_up()
        if live_mappings() > self._held.mappings():
            gc.collect()  # A cycle holds a segment that the kernel may want to free.
        self._shrinker.while_idle(self._channel)

    def take(self, notice: Notice) -> None:
        if self._held.copies.keys() - notice.held:
            self._held.keep_only(notice.held)
            self._shrinker.free_all()
        self._to_import += [name for name in notice.modules if name not in sys.modules]

    def import_ahead(self, *, has_worked: bool) -> None:
        """Import the notebook's heavy libraries, for as long as the kernel has nothing to ask."""
        while self._to_import and not system.wait([self._channel], _IMPORT_PAUSE * has_worked):
            self._status.importing = True  # A run that begins meanwhile must not count this time.
            # A run that needs the module will meet the error itself, and can report it.
            with contextlib.suppress(Exception):
                importlib.import_module(self._to_import.pop(0))
            if not self._to_import:
                self._shrinker.free_all()  # The next run would take the growth for its own.
            self._status.importing = False
            self._status.fixed_threads = self._preparation.process.threads.fixed
