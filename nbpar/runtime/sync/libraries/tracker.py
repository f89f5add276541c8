"""This module is the kernel's side. It keeps a snapshot for each statement that sets something up."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nbpar.runtime.common.quiet import quietly
from nbpar.transfer.code import library_objects
from . import history
from .effects import Effect, Findings, Form
from .imports import Imports
from .paths import Access, Path, is_standard
from .snapshot import TargetSnapshot
from .targets import Target, changes_its_argument, is_shared_object, method_target, target_of
from .verbs import Verb


class LibraryState(NamedTuple):
    """This tells a worker what there is to do when it has imported a package. It stays small."""

    #: Each is a snapshot's key and a package. The worker asks for the description when it needs it.
    snapshots: list[tuple[str, str]]
    #: Each is a module to import, and the package that needs it.
    plugins: list[tuple[str, str]]
    #: These are the statements that the run's own code may execute, and the paths at which they start.
    run_by_workers: list[tuple[Effect, Path]]
    #: Whether further code may be sent later, as in a pool. Then those are all that might be run.
    is_open_ended: bool


@dataclass
class Setting:
    """This is the kernel's record of one target."""

    snapshot: TargetSnapshot | None = None
    key: str = ""
    #: This is the latest statement that a warning could quote, and the number of its cell.
    statement: Effect | None = None
    cell: int = 0
    is_reported: bool = False


class Taken(NamedTuple):
    """This is a snapshot as one run has it. ``quote`` is empty if no warning is due."""

    setting: Setting
    snapshot: TargetSnapshot
    quote: str


@dataclass
class Tracker:
    """This reads each of the user's cells once, and renews a snapshot when its state changes."""

    settings: dict[Target, Setting] = field(default_factory=dict)
    imports: Imports = field(default_factory=Imports)
    #: A statement that is also in one of these set-ups needs no warning.
    set_up_sources: list[str] = field(default_factory=list)
    #: These are the keys of the snapshots that set-ups produced. Workers reach that state unaided.
    _set_up: set[str] = field(default_factory=set)
    _findings: dict[str, Findings] = field(default_factory=dict)
    _cells_read: int = 0
    #: These statements, each with its cell's number, start at a name that is not there yet.
    _waiting: dict[Effect, int] = field(default_factory=dict)
    #: Workers may run these. Each has the name that code with the statement in it would mention.
    _in_workers: dict[tuple[Effect, Path], str] = field(default_factory=dict)
    _plugins: list[tuple[str, str]] = field(default_factory=list)
    _seen: tuple[int, ...] = ()
    _imports_version: tuple[int, ...] = ()
    _lock: threading.RLock = field(default_factory=threading.RLock)

    def update(self) -> None:
        """Read the new cells. This must come before pickling, which needs `library_objects`."""
        namespace = vars(sys.modules["__main__"])
        cells, to_python = history.cells()
        if (seen := (len(cells), len(sys.modules), len(namespace))) == self._seen:
            return
        with self._lock, quietly():
            for number in range(min(self._cells_read, len(cells)), len(cells)):
                self._read(cells[number], number, to_python)
            self._cells_read = len(cells)
            for statement, cell in list(self._waiting.items()):
                if self._resolve(statement, cell, namespace):
                    del self._waiting[statement]
            if (version := self.imports.version) != self._imports_version:
                for path in self.imports.objects():
                    self._share(path)
                self._plugins, self._imports_version = self.imports.plugins(), version
            self._seen = seen

    def take(self, mentioned: Container[str] | None) -> tuple[LibraryState, dict[str, Taken]]:
        """Return the state for a run whose code has the ``mentioned`` names, or any if it is None."""
        state, taken = LibraryState([], self._plugins, [], mentioned is None), {}
        with self._lock, quietly():
            for target, setting in list(self.settings.items()):
                snapshot = self._renewed(target, setting)
                if snapshot and snapshot.descriptions and setting.key not in self._set_up:
                    taken[setting.key] = Taken(setting, snapshot, self._quote(setting))
                    state.snapshots.extend((setting.key, name) for name in snapshot.descriptions)
            runs = self._in_workers.items()
            state.run_by_workers.extend(
                s for s, name in runs if mentioned is None or name in mentioned
            )
        return state, taken

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Send no worker the state that the block leaves, for as long as it stays so."""
        before = self.take(())[1].keys()
        yield
        self.update()
        self._set_up |= self.take(())[1].keys() - before

    def may_be_taken_back(self, target: Target) -> bool:
        """Return whether the notebook also calls something like `unregister` beside a target."""
        with self._lock:
            removals = [other for other in self.settings if other.verb is Verb.REMOVES]
        return any(other.path.parent == target.path.parent for other in removals)

    def forget_set_ups(self) -> None:
        self._set_up.clear()

    def _read(self, cell: str, number: int, to_python: Callable[[str], str]) -> None:
        if (found := self._findings.get(cell)) is None or found.files_run:
            found = self._findings[cell] = Findings(cell, to_python)
            self.imports.add(found)
        for statement in found.statements:
            self._waiting.pop(statement, None)
            self._waiting[statement] = number

    def _resolve(self, statement: Effect, cell: int, namespace: dict[str, Any]) -> bool:
        """Record a statement's target, if it has one. Return False if it is too early to tell."""
        is_running = cell == self._cells_read - 1
        if (start := self.imports.path_of(statement.name, namespace)) is None:
            if method := method_target(statement, namespace):
                self._add(method, statement, cell)
            return bool(method) or not is_running
        if statement.in_workers:
            names = [key for step, key in statement.steps if step is Access.ATTRIBUTE]
            self._in_workers[statement._replace(line=0), start] = (names or [statement.name])[-1]
        if start.module not in sys.modules:
            return False
        try:
            target = target_of(statement, start)
            if target and changes_its_argument(target, namespace.get(statement.argument)):
                return True
        except Exception:
            return not is_running  # The path may lead somewhere once more of the cell has run.
        if target:
            self._add(target, statement, cell)
            self._share(start)
        return True

    def _add(self, target: Target, statement: Effect | None = None, cell: int = 0) -> None:
        if not (statement and statement.quote):
            self.settings.setdefault(target, Setting())
            return
        # Workers apply the settings in the order in which the notebook last made them.
        setting = self.settings[target] = self.settings.pop(target, Setting())
        setting.statement, setting.cell, setting.is_reported = statement, cell, False

    def _share(self, path: Path) -> None:
        """If a library's global is an object with a state, send it by name, and copy that state."""
        if len(path.steps) != 1 or is_standard(path.module):
            return
        holds = Effect(Form.HOLDS, "", (), "", 0, in_workers=False)
        with contextlib.suppress(Exception):  # Getting it may run the library's code.
            if is_shared_object(obj := path.follow()) and (target := target_of(holds, path)):
                library_objects.register(obj, path.module, path.steps[0][1])
                self._add(target)

    def _renewed(self, target: Target, setting: Setting) -> TargetSnapshot | None:
        try:
            if setting.snapshot is None or setting.snapshot.watch.has_changed():
                setting.snapshot, setting.key = TargetSnapshot(target), os.urandom(8).hex()
        except Exception:  # The library has changed so that a path leads nowhere.
            setting.snapshot = None
        return setting.snapshot

    def _quote(self, setting: Setting) -> str:
        statement = setting.statement
        if statement is None or setting.is_reported:
            return ""
        if any(statement.quote.removesuffix("...") in source for source in self.set_up_sources):
            setting.is_reported = True
            return ""
        is_to_come = (
            setting.cell == self._cells_read - 1 and statement.line > history.running_line()
        )
        return "" if is_to_come else statement.quote


TRACKER = Tracker()
