"""This module makes a worker like the notebook before each run, and clean again after it."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from nbpar.runtime.common.state import STATE
from nbpar.runtime.gpus import context as gpu_context
from nbpar.runtime.gpus import spreading
from nbpar.runtime.sync.libraries.applier import LibraryApplier
from nbpar.runtime.sync.libraries.paths import package_of
from nbpar.runtime.sync.libraries.worker_changes import WorkerChanges
from nbpar.runtime.sync.process_state import ProcessState, ProcessStateApplier
from .leftovers import Leftovers
from .setups import WorkerSetups


class Preparation:
    """This applies the process's state, the user's set-ups and the libraries' state, in order."""

    def __init__(self) -> None:
        self.process = ProcessStateApplier()
        self._setups = WorkerSetups()
        self._libraries = LibraryApplier()
        self._changes = WorkerChanges()
        self._leftovers = Leftovers()

    def begin_run(self, state: ProcessState, threads: int) -> None:
        assert STATE.run.globals
        receiver, libraries = STATE.run.globals.receiver, state.library_state
        STATE.run.process_state = state
        due = self._setups.due(state.setups)
        self._libraries.undo_all_but(() if due else libraries.snapshots)
        self.process.apply(state, threads)
        if due:
            STATE.run.has_changed_worker = True  # This stands if a set-up fails halfway.
            with self._leftovers.accepting():
                for key in due:
                    # If a set-up starts workers, they must not run that set-up in turn.
                    earlier = state.setups[: state.setups.index(key)]
                    STATE.run.process_state = state._replace(setups=earlier)
                    self._setups.run(key, receiver.namespace)
            STATE.run.process_state, STATE.run.has_changed_worker = state, False
            self.process.apply(state, threads)  # The notebook may have changed a setting since.
        receiver.provide(self._setups.variables)
        self._libraries.begin_run(libraries)
        self._changes.begin_run(libraries.run_by_workers, is_certain=not libraries.is_open_ended)

    @contextlib.contextmanager
    def importing(self, modules: set[str]) -> Iterator[None]:
        """Run an import, and then set up the ``modules`` that it has brought."""
        began, imported = time.perf_counter(), STATE.import_seconds
        with self._leftovers.accepting(modules) as changed_loggers:
            yield
        self.process.set_log_levels(only={log.name for log in changed_loggers})
        modules |= set(map(package_of, modules))  # A namespace package has no code to report.
        self._libraries.catch_up(modules)
        self._changes.catch_up(modules)
        if threading.current_thread() is threading.main_thread():
            STATE.import_seconds = imported + time.perf_counter() - began

    def end_run(self) -> bool:
        """Take out what was for this run only. Return whether another run may have the worker."""
        is_clean = self._changes.end_run() and self._leftovers.is_clean()
        try:
            self._libraries.end_run()
        except Exception:
            return False
        if gpu_context.has_failed() or spreading.is_order_fixed():
            return False
        distributed = sys.modules.get("torch.distributed")
        is_in_group = distributed and distributed.is_available() and distributed.is_initialized()
        return is_clean and not is_in_group and not STATE.run.has_changed_worker

    def set_up_variables(self) -> dict[str, Any]:
        return self._setups.variables

    def tidy_up(self) -> None:
        """Do the part of the cleaning that the kernel need not wait for."""
        self._leftovers.clear(self.process.levels)
