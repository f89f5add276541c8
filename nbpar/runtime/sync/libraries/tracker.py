"""This module is the kernel's side. It keeps a snapshot for each statement that sets something up."""

import contextlib
import os
import sys
import threading
import tokenize
import warnings
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from nbpar.runtime.common.at_import import CELL_HISTORIES
from nbpar.transfer.code import library_objects
from . import plugins
from .effects import Effect, Findings, Form
from .paths import Access, Path, home_of, is_standard, members
from .snapshot import TargetSnapshot
from .targets import Target, is_shared_object, target_of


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
    #: A statement that is also in one of these set-ups needs no warning.
    set_up_sources: list[str] = field(default_factory=list)
    #: These are the keys of the snapshots that set-ups produced. Workers reach that state unaided.
    _set_up: set[str] = field(default_factory=set)
    _findings: dict[str, Findings] = field(default_factory=dict)
    _cells_read: int = 0
    #: This holds the imports and names of all the cells together.
    _all: Findings = field(default_factory=lambda: Findings(""))
    #: These statements, each with its cell's number, start at a name that is not there yet.
    _waiting: dict[Effect, int] = field(default_factory=dict)
    _in_workers: dict[tuple[Effect, Path], str] = field(default_factory=dict)
    _plugins: list[tuple[str, str]] = field(default_factory=list)
    _seen: tuple[int, ...] = ()
    _imports_seen: tuple[int, ...] = ()
    _lock: threading.RLock = field(default_factory=threading.RLock)

    @property
    def imported(self) -> list[str]:
        """The names of the modules that the user's own code imports."""
        return self._all.imported

    def update(self) -> None:
        """Read the new cells. This must come before pickling, which needs `library_objects`."""
        namespace = vars(sys.modules["__main__"])
        with self._lock, quietly():
            cells, to_python = _history(namespace)
            for number in range(min(self._cells_read, len(cells)), len(cells)):
                self._read(cells[number], number, to_python)
            self._cells_read = len(cells)
            if (seen := (len(cells), len(sys.modules), len(namespace))) != self._seen:
                self._resolve_waiting(namespace)
                self._follow_imports()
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

    def forget_set_ups(self) -> None:
        self._set_up.clear()

    def _read(self, cell: str, number: int, to_python: Callable[[str], str]) -> None:
        if (found := self._findings.get(cell)) is None:
            found = self._findings[cell] = Findings(cell, to_python)
            self._all.imports |= found.imports
            self._all.imported += [n for n in found.imported if n not in self._all.imported]
            self._all.starred += found.starred
            self._all.names_read |= found.names_read
        for statement in found.statements:
            self._waiting.pop(statement, None)
            self._waiting[statement] = number

    def _start_of(self, name: str, namespace: dict[str, Any]) -> Path | None:
        """Return the path of what a name stands for, if that is part of a module."""
        module, attribute = self._all.imports.get(name, (None, None))
        if name in namespace:
            return home_of(namespace[name], [*filter(None, [module]), *self._all.starred])
        return module and Path(module, ((Access.ATTRIBUTE, attribute),) if attribute else ())  # type: ignore[return-value]

    def _resolve_waiting(self, namespace: dict[str, Any]) -> None:
        for statement, cell in list(self._waiting.items()):
            start, is_running = (
                self._start_of(statement.name, namespace),
                cell == self._cells_read - 1,
            )
            if start and statement.in_workers:
                names = [key for step, key in statement.steps if step is Access.ATTRIBUTE]
                self._in_workers[statement, start] = (names or [statement.name])[-1]
            if (start and start.module not in sys.modules) or (not start and is_running):
                continue
            try:
                target = start and target_of(statement, start)
            except Exception:
                if is_running:
                    continue  # The path may be there once more of the cell has run.
            else:
                if start and target:
                    self._add(target, statement, cell)
                    self._share(start)
            del self._waiting[statement]

    def _add(self, target: Target, statement: Effect | None = None, cell: int = 0) -> None:
        if not (statement and statement.quote):
            self.settings.setdefault(target, Setting())
            return
        # Workers apply the settings in the order in which the notebook last made them.
        setting = self.settings[target] = self.settings.pop(target, Setting())
        setting.statement, setting.cell, setting.is_reported = statement, cell, False

    def _share(self, path: Path) -> None:
        """If a library's global is an object with a state, send it by name, and copy that state."""
        with contextlib.suppress(Exception):
            if (
                len(path.steps) == 1
                and not is_standard(path.module)
                and is_shared_object(obj := path.follow())
            ):
                holds = Effect(Form.HOLDS, "", (), "", 0, False)
                if target := target_of(holds, path):
                    library_objects.register(obj, path.module, path.steps[0][1])
                    self._add(target)

    def _follow_imports(self) -> None:
        found = self._all
        if (seen := (len(self._findings), len(sys.modules))) == self._imports_seen:
            return
        named = [(module, name) for module, name in found.imports.values() if name]
        for module in filter(sys.modules.get, found.starred):
            named += [
                (module, n) for n in sorted(found.names_read & members(sys.modules[module]).keys())
            ]
        for module, name in named:
            if name in getattr(sys.modules.get(module), "__dict__", ()):
                self._share(Path(module).then(Access.ATTRIBUTE, name))
        used = {
            f"{module}.{name}" if name else module
            for bound, (module, name) in found.imports.items()
            if bound in found.names_read
        }
        self._plugins = [
            (module, package)
            for module in filter(sys.modules.get, found.imported)
            for package in plugins.packages_needing(
                module,
                is_used=module in used
                or module.rpartition(".")[2] in found.names_read
                or any(u.startswith(f"{module}.") for u in used)
                or module in found.starred,
            )
        ]
        self._imports_seen = seen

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
            return ""
        is_to_come = setting.cell == self._cells_read - 1 and statement.line > _running_line()
        return "" if is_to_come else statement.quote


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings, which reading a deprecated setting would give."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def _running_line() -> float:
    """Return the line that the running cell or script has got to."""
    frame: FrameType | None = sys._getframe()
    namespace, line = vars(sys.modules["__main__"]), float("inf")
    while frame:
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            line = frame.f_lineno or line
        frame = frame.f_back
    return line


_scripts: dict[str, list[str]] = {}


def _history(namespace: dict[str, Any]) -> tuple[list[str], Callable[[str], str]]:
    """Return the cells that have run, or a script as one cell, and what translates a magic's text."""
    for history in CELL_HISTORIES:
        if found := history():
            return found
    if (file := str(namespace.get("__file__", ""))) not in _scripts:
        _scripts[file] = []
        with (
            contextlib.suppress(OSError, SyntaxError, TypeError, ValueError),
            tokenize.open(file) as source,
        ):
            _scripts[file] = [source.read()]
    return _scripts[file], str


TRACKER = Tracker()
