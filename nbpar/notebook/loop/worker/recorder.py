"""The recorder writes a worker's iteration logs, and checks each iteration as it runs."""

import contextlib
import os
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.iteration_log import Drained, IterationLog, LogEvent
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.loop.tracking.object_refs import base_of
from nbpar.notebook.loop.tracking.objects import is_simple
from nbpar.notebook.loop.tracking.snapshot import Change, Snapshot
from nbpar.runtime.common.state import STATE
from nbpar.transfer.objects.type_checks import ATOMS
from .early_reader import EarlyReader, EarlyReads
from .guard import WriteGuard, explain_changes
from .watched import Watched


class Recorder:
    """This is the workers' program's ``__recorder``.

    It notes a problem in `cannot_split` instead of raising it, which the user's code could catch.
    """

    def __init__(
        self, program: WorkerProgram, namespace: dict[str, Any], guard: WriteGuard
    ) -> None:
        self.program, self.namespace, self._guard = program, namespace, guard
        self.shared = guard.shared
        self.cannot_split: CannotSplit | None = None
        #: All of a chunk's iterations append to this log.
        self.log: list[Any] = []
        self.running = self.has_events = self.is_repeating = False
        #: An iteration gets this only once it records more than values.
        self.current: IterationLog | None = None
        #: This gives, by id, the line that each of the chunk's operands is for.
        self.lines: dict[int, int] = {}
        self.deleted_names: set[str] = set()
        #: These must not change before the iteration ends. Each has a line, and what it does.
        self._frozen: list[tuple[Snapshot, int, str]] = []
        #: The running iteration has this index, and may change these. Its changes since the log
        #: had the length `_since` are yet to be recorded.
        self.index, self.watched, self._since = 0, list[Watched](), 0
        self._early = EarlyReads(
            program, namespace, lambda read: self._details().early_reads.append(read), self.stop
        )
        self._raised: BaseException | None = None
        self._settings: list[Any] = []

    def begin(self) -> list[Any]:
        """Start a chunk, and return its log."""
        self.log, self.lines, self.current = [], {}, None
        self.running, self.has_events = True, False
        return self.log

    def _details(self) -> IterationLog:
        if self.current is None:
            self.current = IterationLog()
        return self.current

    def stop(self, reason: CannotSplit) -> None:
        self.cannot_split = self.cannot_split or reason
        self._details()

    def _snapshot(self, label: str, value: Any) -> Snapshot:
        return Snapshot(self._guard.shared).add(label, value)

    def begin_iteration(self, index: int) -> None:
        self.index = index
        self._early.asked.clear()

    def watch(self, watched: list[Watched]) -> None:
        self.watched, self._since = watched, len(self.log)
        self._details()

    def rewind(self, start: int) -> None:
        """Forget what the iteration has recorded since the log had this length."""
        del self.log[start:]
        self._frozen.clear()
        self._early.asked.clear()
        self.deleted_names.clear()
        self.current, self._raised, self._since = IterationLog(), None, start

    def finish(self) -> IterationLog:
        """End an iteration that has recorded more than values."""
        details, namespace, log = self._details(), self.namespace, self.log
        left = {n: namespace.pop(n) for n in self.program.handed_over if n in namespace}
        if left := left | {n: namespace[n] for n in self.program.copied if n in self.program.bound}:
            has_raised = bool(log) and type(log[-1]) is LogEvent and log[-1].kind == "raise"
            log.insert(len(log) - has_raised, LogEvent("bind", left))
        try:
            self._guard.check_figures()
            for snapshot, line, does in self._frozen:
                if found := snapshot.changes():
                    problem = f"the iteration changes {found[0].label} after this line {does}"
                    raise CannotSplit(problem, "Change a copy of it instead.", line)
            self._record_changes(is_last=True)
        except CannotSplit as reason:
            self.stop(reason)
        self._frozen.clear()
        self.deleted_names.clear()
        self.current, self._raised, self.watched = None, None, []
        details.end, self.has_events = len(log), True
        return details

    def _record_changes(self, *, is_last: bool) -> None:
        for each in self.watched:
            patches = each.patches(is_last=is_last)
            self._details().patches += [(self._since, patch) for patch in patches]
        self._since = len(self.log)

    def emit(self, event: LogEvent) -> bool:
        """Log the event if a chunk is running, and return whether it is."""
        if self.running:
            self._details()
            self.log.append(event)
        return self.running

    def _freeze(self, label: str, value: Any, line: int, does: str) -> IterationLog:
        self._frozen.append((self._snapshot(label, value), line, does))
        return self._details()

    def _data_in(self, roots: Iterable[Any]) -> set[int]:
        """Return the ids of the mutable objects that the roots hold, and of their views' bases."""
        inside = objects.walk(roots, stop=lambda obj: id(obj) in self._guard.shared)
        return {id(part) for part in _with_bases(inside) if objects.is_data(part)}

    # The generated code calls the remaining methods.

    def reached(self, line: int) -> None:
        """Check the state at a point where the kernel runs a statement, and may go no further."""
        program = self.program
        try:
            self._guard.quick_check(everything=line in program.break_lines)
            if self.watched and line in program.read_later and line not in program.inner_lines:
                self._record_changes(is_last=False)
        except CannotSplit as reason:
            self.stop(reason)
        for name in program.changed_later.get(line, ()) if line in program.break_lines else ():
            value = self.namespace.get(name)
            if not is_simple((value,)) and not any(id(value) in w.paths for w in self.watched):
                self._freeze(f"`{name}`", value, line, "may have left the loop")

    def operand(self, value: Any, line: int, name: str = "") -> Any:
        """Return a value for the log, and see that it does not change before the log is pickled."""
        if type(value) in ATOMS or is_simple((value,)):
            return value
        self.lines.setdefault(id(value), line)
        if (later := self.program.read_later.get(line)) is not None:
            details = self._freeze(f"`{name}`" if name else "a value", value, line, "has used it")
            others = map(self.namespace.get, later)
            if self.program.may_mutate and self._data_in([value]) & self._data_in(others):
                details.still_used[len(self.log)] = line
        return value

    def drain(self, value: Any) -> Any:
        """Return an iterator's items in a form that can be sent, and any other value as it is."""
        if not isinstance(value, Iterator):
            return value
        drained = Drained([])
        try:
            drained.items.extend(value)
        except Exception as error:
            drained.error = error
        return drained

    def variables(self, names: list[str], line: int) -> dict[str, Any]:
        """Return the temporaries that a kernel statement needs. The worker keeps them too."""
        values = {}
        for name in names:
            if name in self.namespace:
                values[name] = self.operand(self.namespace[name], line, name)
            elif name in self.program.maybe_carried:
                self.stop(_needs_earlier_value(name, line))
        return values

    def hand_over(self, depths: dict[str, float], others: list[str], line: int) -> dict[str, Any]:
        """Give up temporaries that the kernel will write to, each as far in as its depth says."""
        values = self.variables(list(depths), line)
        still_used, shared = self._details().still_used, self._guard.shared
        still_used.pop(len(self.log), None)
        for name, value in values.items():
            del self.namespace[name]
            parts = _with_bases(filter(objects.is_data, objects.walk([value], depths[name])))
            ids = set(map(id, parts))
            if known := [obj for obj in parts if id(obj) in shared]:
                self.stop(explain_changes([Change(shared.path_to(known[0])[0])]))
            for at in list(still_used):  # From here on, a change to it is expected.
                if not ids.isdisjoint(map(id, objects.walk([self.log[at]]))):
                    del still_used[at]
            for other in others if ids else ():  # The worker goes on using these.
                held = _with_bases(objects.walk([self.namespace.get(other)]))
                if not ids.isdisjoint(map(id, held)):
                    problem = f"it changes `{name}`, which `{other}` also refers to"
                    self.stop(CannotSplit(problem, line=line, name=name))
        return values

    def early(self, name: str, indexer: str) -> EarlyReader:
        return EarlyReader(self._early, name, indexer, self.index)

    def probe(self, line: int) -> None:
        self._guard.probe(line)

    def draws(self, line: int) -> None:
        """Note that a line has used a part of a figure, which only the notebook has."""
        lines = {line, *(self.cannot_split.drawing if self.cannot_split else ())}
        problem = "it uses a part of a figure, which is in its item"
        self.cannot_split = CannotSplit(problem, line=min(lines), drawing=frozenset(lines))
        self._details()

    def ends(self, error: BaseException | None = None) -> None:
        """Note that the loop is over after this iteration, which may have failed with an error."""
        if error is not None and (notebook := STATE.run.globals):
            notebook.receiver.failed_frames.add(error)
        self._details().last = True

    def deleted(self, names: list[str]) -> None:
        self._details()
        self.deleted_names.update(names)

    def caught(self, name: str | None) -> None:
        """Look at an exception before the user's code hides it, in case the split is its cause."""
        error, copies = sys.exc_info()[1], self.program.copies
        if isinstance(error, NameError) and error.name in self.program.absent:
            self.stop(_needs_earlier_value(str(error.name), 0))
        elif isinstance(error, NameError) and _is_from_eval(error):
            problem = f"`eval` looks for `{error.name}`, which the workers were not sent"
            self.stop(CannotSplit(problem, "Keep the values in a dict.", name="eval"))
        elif isinstance(error, AttributeError) and copies and copies.removes_fits:
            self.stop(CannotSplit("it may use an estimator's earlier fit", stale_copies=True))
        if name:  # Python deletes the name of `except ... as name`.
            self.deleted([name])

    def raised(self) -> None:
        """Log the current exception, once however many blocks it passes through."""
        self.caught(None)
        if (error := sys.exc_info()[1]) is not self._raised:
            self._raised = error
            self.emit(LogEvent("raise", error))

    def handling(self) -> None:
        self._raised = None

    def before_with(self) -> None:
        self._settings = _settings()

    def inside_with(self, line: int) -> None:
        with contextlib.suppress(ValueError):  # Comparing failed on an array, which is a new value.
            if self._settings == _settings():
                return
        problem = "its `with` changes a setting that the notebook's statements would not have"
        self.stop(CannotSplit(problem, "Update the loop's results after the block.", line))

    def after_with(self) -> None:
        if self._raised is not None:
            self._raised = None
            self.mark("swallowed")

    def mark(self, text: str) -> None:
        self.emit(LogEvent("mark", text))


def _with_bases(found: Iterable[Any]) -> list[Any]:
    return [part for obj in found for part in (obj, base_of(obj)) if part is not None]


def _settings() -> list[Any]:
    """Return what arithmetic, printing and plotting depend on, besides their operands."""
    found: list[Any] = [sys.stdout, sys.stderr, os.getcwd(), [*warnings.filters]]
    if decimal := sys.modules.get("decimal"):
        context = decimal.getcontext()
        found += context.prec, context.rounding, dict(context.traps)
    if np := sys.modules.get("numpy"):
        found += np.geterr(), np.get_printoptions()
    if torch := sys.modules.get("torch"):
        found += torch.is_grad_enabled(), torch.get_default_dtype()
    if matplotlib := sys.modules.get("matplotlib"):
        found.append(dict(dict.items(matplotlib.rcParams)))
    return found


def _is_from_eval(error: BaseException) -> bool:
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code.co_filename == "<string>"


def _needs_earlier_value(name: str, line: int) -> CannotSplit:
    problem = f"it needs the value of `{name}` from an earlier iteration"
    return CannotSplit(problem, f"Set `{name}` in every iteration.", line, name)
