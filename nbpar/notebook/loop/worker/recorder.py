"""What the workers' program calls, under the name ``__io``, to put more than values on the tape."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from nbpar.notebook.loop.compile import with_blocks
from nbpar.notebook.loop.iteration_log import CannotSplit, IterationLog, LogEvent, drain
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import early_reads, object_refs, object_state, objects
from nbpar.notebook.loop.tracking.object_refs import ObjectPaths
from nbpar.notebook.loop.tracking.objects import ATOMS, is_simple
from nbpar.notebook.loop.tracking.snapshot import Change, Snapshot

from . import guard
from .guard import WriteGuard


@dataclass
class _Item:
    """The current item, if it can change."""

    value: Any
    paths: ObjectPaths
    snapshot: Snapshot
    #: The ids of what it held at the start, and where on the tape the watch was made.
    original: set[int]
    since: int


class Recorder:
    drain = staticmethod(drain)

    def __init__(
        self, program: WorkerProgram, namespace: dict[str, Any], guard: WriteGuard
    ) -> None:
        self.program, self.namespace, self._guard = program, namespace, guard
        self.cannot_split: CannotSplit | None = None
        self.running = False
        #: The chunk's tape, whether any of its iterations has a record, and the current one's.
        self.log: list[Any] = []
        self.has_events = False
        self.current: IterationLog | None = None
        #: By id, the line that each of the chunk's operands is for.
        self.lines: dict[int, int] = {}
        #: The names that the iteration has deleted.
        self.deleted_names: set[str] = set()
        #: What must stay as it is until the iteration ends, each with a line and what it does.
        self._held: list[tuple[Snapshot, int, str]] = []
        self._item: _Item | None = None
        self._raised: BaseException | None = None
        self._settings: list[Any] = []

    def begin(self) -> list[Any]:
        self.log, self.lines, self.current = [], {}, None
        self.running, self.has_events = True, False
        return self.log

    def details(self) -> IterationLog:
        if self.current is None:
            self.current = IterationLog()
        return self.current

    def stop(self, cannot_split: CannotSplit) -> None:
        self.cannot_split = self.cannot_split or cannot_split
        self.details()

    def watch_item(self, item: Any, paths: ObjectPaths) -> None:
        snapshot = Snapshot(self._guard.shared).add("the item", item)
        self._item = _Item(item, paths, snapshot, snapshot.seen, len(self.log))
        self.details()

    def finish(self) -> IterationLog:
        """Ends an iteration that has more to tell than values."""
        record, namespace = self.details(), self.namespace
        if left := {
            name: namespace.pop(name) for name in self.program.handed_over if name in namespace
        }:
            self.log.insert(len(self.log) - self._has_just_raised(), LogEvent("lend", left))
        try:
            guard.check_figures()
            for snapshot, line, does in self._held:
                if found := snapshot.changes():
                    problem = f"the iteration changes {found[0].label} after this line {does}"
                    raise CannotSplit("", problem, "Change a copy of it instead.", line=line)
            if self._item:
                self._patch(self._item)
        except CannotSplit as cannot_split:
            self.stop(cannot_split)
        self._held.clear()
        self.deleted_names.clear()
        self.current = self._raised = self._item = None
        record.end, self.has_events = len(self.log), True
        return record

    def _has_just_raised(self) -> bool:
        last = self.log[-1] if self.log else None
        return type(last) is LogEvent and last.kind == "raise"

    def _patch(self, item: _Item) -> bool:
        """Records what has been done to the item since its watch was made, if anything."""
        found = {id(change.obj): change.obj for change in item.snapshot.changes(caches=True)}
        # What the iteration itself put in the item travels whole.
        for key in (key for key in found if key in item.original):
            patch = object_state.describe(found[key])
            if patch is None or key not in item.paths:
                problem = f"it changes a {type(found[key]).__name__} inside the loop's item"
                raise CannotSplit("", problem, "Work on a copy of the item.")
            self.details().patches.append((item.since, patch))
        return bool(found)

    def emit(self, event: LogEvent) -> bool:
        if self.running:
            self.details()
            self.log.append(event)
        return self.running

    # What the generated code calls.

    def reached(self, line: int) -> None:
        """The notebook runs a statement at this point, and may go no further."""
        program, item = self.program, self._item
        try:
            self._guard.quick_check(everything=line in program.break_lines)
            if item and line in program.later and line not in program.inner_lines:
                if self._patch(item):
                    item.snapshot = Snapshot(self._guard.shared).add("the item", item.value)
                item.since = len(self.log)
        except CannotSplit as cannot_split:
            self.stop(cannot_split)
        for name in program.changed_later.get(line, ()) if line in program.break_lines else ():
            value = self.namespace.get(name)
            if not is_simple((value,)) and not (item and id(value) in item.paths):
                self._hold(f"`{name}`", value, line, "may have left the loop")

    def _hold(self, label: str, value: Any, line: int, does: str) -> IterationLog:
        self._held.append((Snapshot(self._guard.shared).add(label, value), line, does))
        return self.details()

    def operand(self, value: Any, line: int, name: str = "") -> Any:
        """The tape is pickled after the iteration, so the value must not change until then."""
        if type(value) in ATOMS or is_simple((value,)):
            return value
        self.lines.setdefault(id(value), line)
        if (later := self.program.later.get(line)) is not None:
            record = self._hold(f"`{name}`" if name else "a value", value, line, "has used it")
            if self.program.may_mutate and self._is_reachable(value, later):
                record.still_used[len(self.log)] = line
        return value

    def _is_reachable(self, value: Any, names: Iterable[str]) -> bool:
        """Whether any part of the value can be reached through these names."""

        def parts(roots: Iterable[Any]) -> set[int]:
            inside = objects.walk(roots, stop=lambda obj: id(obj) in self._guard.shared)
            both = (part for obj in inside for part in (obj, object_refs.base_of(obj)))
            return {id(part) for part in both if part is not None and objects.is_data(part)}

        return not parts([value]).isdisjoint(parts(map(self.namespace.get, names)))

    def lend(self, names: list[str], line: int) -> dict[str, Any]:
        values = {}
        for name in names:
            if name in self.namespace:
                values[name] = self.operand(self.namespace[name], line, name)
            elif name in self.program.maybe_carried:
                self.stop(_earlier_value(name, line))
        return values

    def hand_over(self, depths: dict[str, float], others: list[str], line: int) -> dict[str, Any]:
        """``depths`` says how far into each value the notebook will write."""
        values = self.lend(list(depths), line)
        still_used, namespace, shared = (
            self.details().still_used,
            self.namespace,
            self._guard.shared,
        )
        still_used.pop(len(self.log), None)
        for name, value in values.items():
            del namespace[name]
            written = [o for o in objects.walk([value], depths[name]) if objects.is_data(o)]
            parts = [p for obj in written for p in (obj, object_refs.base_of(obj)) if p is not None]
            ids = set(map(id, parts))
            if known := [obj for obj in parts if id(obj) in shared]:
                self.stop(guard.changed(Change(shared.route(known[0])[0], None, False)))
            for at in list(still_used):  # From here on, a change to it is expected.
                if not ids.isdisjoint(map(id, objects.walk([self.log[at]]))):
                    del still_used[at]
            for other in others if ids else ():
                held = objects.walk([namespace.get(other)])
                if any(id(obj) in ids or id(object_refs.base_of(obj)) in ids for obj in held):
                    problem = f"it changes `{name}`, which `{other}` also refers to"
                    self.stop(CannotSplit(name, problem, line=line))
        return values

    def peek(self, name: str, indexer: str) -> _EarlyReader:
        return _EarlyReader(lambda key: self._peek(name, indexer, key))

    def _peek(self, name: str, indexer: str, key: Any) -> Any:
        problem = f"it reads an element of `{name}` that the loop also sets"
        try:
            value = early_reads.element(self.namespace, name, indexer, key)
        except Exception:
            self.stop(CannotSplit(name, problem))
            raise
        if name in self.program.late and early_reads.can_go_stale(value):
            self.stop(CannotSplit(name, problem, f"Write to `{name}` at the end of the body."))
        self.details().early_reads.append(
            early_reads.EarlyRead(name, indexer, key, early_reads.value_digest(value))
        )
        return value

    def ends(self) -> None:
        self.details().last = True

    def deleted(self, names: list[str]) -> None:
        self.details()
        self.deleted_names.update(names)

    def caught(self, name: str | None) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, NameError) and error.name in self.program.absent:
            self.stop(_earlier_value(str(error.name), 0))
        elif isinstance(error, NameError) and _is_from_text(error):
            problem = f"`eval` looks for `{error.name}`, which the workers were not sent"
            self.stop(CannotSplit("eval", problem, "Keep the values in a dict."))
        if name:
            self.deleted([name])

    def raised(self) -> None:
        self.caught(None)
        if (error := sys.exc_info()[1]) is not self._raised:
            self._raised = error
            self.emit(LogEvent("raise", error))

    def handling(self) -> None:
        self._raised = None

    def entering(self) -> None:
        self._settings = with_blocks.settings()

    def entered(self, line: int) -> None:
        if not with_blocks.are_same(self._settings, with_blocks.settings()):
            problem = "its `with` changes a setting that the notebook's statements would not have"
            remedy = "Update the loop's results after the block."
            self.stop(CannotSplit("", problem, remedy, line=line))

    def left_context(self) -> None:
        """If an exception is on the tape, the context manager has swallowed it."""
        if self._raised is not None:
            self._raised = None
            self.mark("swallowed")

    def mark(self, text: str) -> None:
        self.emit(LogEvent("mark", text))


class _EarlyReader:
    """Stands for ``a`` in ``f(a[i])`` or ``f(a.column)``, where the notebook writes to ``a``."""

    def __init__(self, read: Any) -> None:
        self.__read = read

    def __getitem__(self, key: Any) -> Any:
        return self.__read(key)

    __getattr__ = __getitem__


def _is_from_text(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename == "<string>"


def _earlier_value(name: str, line: int) -> CannotSplit:
    problem = f"it needs the value of `{name}` from an earlier iteration"
    return CannotSplit(name, problem, f"Set `{name}` in every iteration.", line=line)
