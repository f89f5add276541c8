"""The workers' side: runs iterations, and records a tape for each."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import time
import types
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from ...runtime.hooks import Hooked
from ...transfer import Origin, Replica
from ...transfer.pickler import Discard, Pickler
from ...transfer.reach import names_in
from ...transfer.variables import Variable
from . import guard, objects, output, patches, peeks, twins
from .guard import Guard
from .history import Blank, History, Stretch
from .objects import ATOMS, is_simple
from .orders import Answer, Program, Question
from .tape import Event, Obstacle, Record, Seal, drain
from .twins import MEMBERS, Atlas
from .watch import Change, Watch

_LISTS = frozenset({list})
_FIGURES = "matplotlib._pylab_helpers"
#: Bytes of temporaries that a worker holds for the iterations that ran ahead.
_HISTORY, _HISTORY_WITH_BREAK = 64 << 20, 512 << 20


@dataclass
class Iterations(Hooked):
    loses_writes, isolated = False, True

    program: Program
    #: Objects in the notebook's sets. A set gives them no address, so this list does.
    members: list[Any]
    #: Set if the items are indices into this.
    dataset: Any = None

    def variables(self, origin: Origin) -> list[Variable]:
        code = self.program.code
        origin.provided.update(self.program.absent)
        origin.files.add(code.co_filename)
        origin.modules.add_names(names_in(code).mentioned, direct=True)
        private = self.program.private
        return origin.variables(sorted(self.program.sent, key=lambda name: name not in private))

    def arrive(self, replica: Replica, cleanup: contextlib.ExitStack) -> None:
        with objects.uncollected():
            self._runner = _Runner(self.program, self.members, self.dataset, replica)
        cleanup.callback(vars(self._runner).clear)  # Its cycles would hold the data.
        cleanup.enter_context(output.taped(self._runner.emit))
        cleanup.callback(twins.finders.pop, replica, None)
        cleanup.callback(objects.forget_types)

    def __call__(self, item: Any) -> Any:
        return self.begin(0)(item)

    def begin(self, start: int) -> Callable[[Any], Any]:
        return self._runner.begin(start) if start >= 0 else self._runner.answer

    def seal(self, results: list[Any]) -> None:
        if results and not isinstance(results[0], Answer):
            self._runner.seal(results)


@dataclass
class _Peeking:
    """Stands for ``a`` in ``f(a[i])``, where the notebook writes ``a[i]`` afterwards."""

    runner: _Runner
    name: str
    indexer: str

    def __getitem__(self, key: Any) -> Any:
        runner, name = self.runner, self.name
        problem = f"it reads an element of `{name}` that the loop also sets"
        try:
            value = peeks.element(runner.namespace, name, self.indexer, key)
        except Exception:
            runner.stop(Obstacle(name, problem, "", False))
            raise
        if name in runner.program.late and peeks.can_go_stale(value):
            runner.stop(
                Obstacle(name, problem, f"Write to `{name}` at the end of the body.", False)
            )
        runner.details().peeks.append(peeks.Peek(name, self.indexer, key, peeks.fingerprint(value)))
        return value


class _Runner:
    """The generated code knows it as ``__io``."""

    drain = staticmethod(drain)

    def __init__(
        self, program: Program, members: list[Any], dataset: Any, replica: Replica
    ) -> None:
        self.program, self.dataset, self.replica = program, dataset, replica
        self.namespace = namespace = replica.namespace
        self.body = types.FunctionType(program.code, namespace)
        own = frozenset(program.temporaries + program.passing)
        self.guard = Guard(replica, program.private, own, dataset, prompt=program.breaks)
        self.guard.shared.add(MEMBERS, members)
        budget = _HISTORY_WITH_BREAK if program.breaks else _HISTORY
        self.history = History(program.temporaries, budget)
        self.obstacle: Obstacle | None = None
        #: The iteration that ended the loop, if this worker has seen one.
        self.end = sys.maxsize
        self.tape: list[Any] = []
        self.record: Record | None = None
        self.stretch = Stretch(0)
        #: Whether an iteration has run since the last check; the chunks so far, and those checked.
        self.unchecked = False
        self._chunks = self._checked = 0
        self._running = False
        self._exposed: list[tuple[Watch, int]] = []
        #: By id, the line that each of the chunk's operands is for.
        self._lines: dict[int, int] = {}
        self._deleted: set[str] = set()
        self._raised: BaseException | None = None
        opened: dict[int, Any] = {}
        roots = {**namespace, MEMBERS: members}
        twins.finders[replica] = lambda route: twins.follow(roots[route[0]], route[1:], opened)

    # Running.

    def begin(self, start: int) -> Callable[[Any], Any]:
        self.guard.adopt()
        stretch = self.stretch = Stretch(start)
        self._running = True
        if start > self.end or self.obstacle:
            return _skip
        body, guard_, clock, dataset = self.body, self.guard, time.perf_counter, self.dataset
        names, pop, modules = self.program.temporaries, self.namespace.pop, sys.modules
        blanks, passing = [Blank.UNSET] * len(names), self.program.passing
        keep_values, keep_tape = stretch.values.extend, stretch.tapes.append
        over = False

        def iterate(item: Any) -> Any:
            nonlocal over
            if over:
                return None
            tape = self.tape = []
            watch = None
            try:
                if dataset is not None:
                    item = dataset[item]
                elif type(item) not in ATOMS and not is_simple((item,)):
                    watch = self._watch_item(item)
                body(item, tape.append, self)
            except BaseException:
                self.raised()
                self.ends()
            keep_values(map(pop, names, blanks))
            keep_tape(tape)
            result: Any = tape
            if watch is not None or passing or self.record or _FIGURES in modules:
                result = self._finish(tape, watch)
                over = self.obstacle is not None or self.end < start + len(stretch.tapes)
            if clock() < guard_.due:
                self.unchecked = True
            elif not self._check():
                over = True
            return result

        return iterate

    def _watch_item(self, item: Any) -> Watch:
        stretch, shared = self.stretch, self.guard.shared
        at = len(stretch.tapes)
        stretch.items[at] = Atlas().add(("item", stretch.start + at), item, skip=shared)
        return Watch(shared).add("the item", item)

    def _finish(self, tape: list[Any], item: Watch | None) -> Any:
        if left := {n: self.namespace.pop(n) for n in self.program.passing if n in self.namespace}:
            self.details()
            failed = bool(tape) and type(tape[-1]) is Event and tape[-1].kind == "raise"
            tape.insert(len(tape) - failed, Event("lend", left))
        names, values = self.program.temporaries, self.stretch.values
        for at, name in enumerate(names if self._deleted else (), -len(names)):
            if name in self._deleted and values[at] is Blank.UNSET:
                values[at] = Blank.DELETED
        try:
            guard.check_figures()
            for watch, line in self._exposed:
                if found := watch.changes():
                    problem = f"the iteration changes {found[0].label} after this line has used it"
                    raise Obstacle("", problem, "Use a copy on this line.", False, line)
            if item:
                self._describe_changes(item.changes(caches=True))
        except Obstacle as obstacle:
            self.stop(obstacle)
        self._exposed.clear()
        self._deleted.clear()
        record, self.record, self._raised = self.record, None, None
        if record and record.last:
            self.end = min(self.end, self.stretch.start + len(self.stretch.tapes) - 1)
        return record or tape

    def _describe_changes(self, found: list[Change]) -> None:
        for obj in {id(change.obj): change.obj for change in found}.values():
            patch = patches.describe(obj)
            known = id(obj) in self.stretch.items[len(self.stretch.tapes) - 1]
            if patch is None or not known or self.program.breaks:
                problem = f"it changes a {type(obj).__name__} inside the loop's item"
                raise Obstacle("", problem, "Work on a copy of the item.", False)
            self.details().patches.append(patch)

    def _check(self) -> bool:
        self.unchecked = False
        try:
            self.guard.check()
        except Obstacle as obstacle:
            self.stop(obstacle)
        return self.obstacle is None

    def stop(self, obstacle: Obstacle) -> None:
        self.obstacle = self.obstacle or obstacle
        self.details()

    def details(self) -> Record:
        if self.record is None:
            self.record = Record(self.tape)
        return self.record

    def seal(self, results: list[Any]) -> None:
        self._running = False
        stretch = self.stretch
        stretch.count = len(stretch.tapes)
        ends = self.end < stretch.start + len(results)
        if self.unchecked and (ends or time.perf_counter() >= self.guard.due):
            self._check()
        eventful = not _LISTS.issuperset(map(type, results))
        try:
            if not eventful and ATOMS.issuperset(map(type, itertools.chain(*results))):
                # Tuples of atoms cost the garbage collector nothing, on either side.
                results[:], stretch.tapes = map(tuple, results), []
            elif not self.obstacle:
                self._detach(results)
        except Obstacle as obstacle:
            self.obstacle = obstacle
        except Exception as error:
            problem = f"a value that it needs cannot leave the worker ({error})"
            self.obstacle = Obstacle("", problem, "", False)
        if self.obstacle:
            results[:] = [None] * len(results)
        self.history.add(stretch)
        self._lines.clear()
        self.record = None
        self._chunks += 1
        if not self.unchecked:
            self._checked = self._chunks
        state = os.getpid(), self._chunks, self._checked, self.obstacle
        results[0] = Seal(results[0], *state, eventful, ends, self.guard.caches)

    def _detach(self, results: list[Any]) -> None:
        for at, result in enumerate(results):
            if result is None or (type(result) is list and is_simple(result)):
                continue
            record = result if type(result) is Record else Record(result)
            atlases = [self.guard.shared, *filter(None, [self.stretch.items.get(at)])]
            bodies = _bodies(record.entries)
            try:
                # In one piece, so that what is one object here is one object there.
                bodies, record.patches = self._for_sending((bodies, record.patches), atlases)
            except Obstacle:
                self._blame(record, atlases)
                raise
            record.entries = [
                Event(entry.kind, body) if type(entry) is Event else body
                for entry, body in zip(record.entries, bodies, strict=True)
            ]
            results[at] = record if record is result else record.entries

    def _for_sending(self, value: Any, atlases: list[Atlas]) -> Any:
        self._refuse_scratch(value)
        return twins.detach(value, atlases, self._inspect, self.namespace)

    def _blame(self, record: Record, atlases: list[Atlas]) -> None:
        """Raises the obstacle again, with the line of the entry that has it."""
        for body in _bodies(record.entries):
            try:
                self._for_sending(body, atlases)
            except Obstacle as found:
                parts = [body, *(body.values() if type(body) is dict else ())]
                lines = [found.line, *map(self._lines.get, map(id, parts)), self.program.last_line]
                line = next(filter(None, lines))
                raise Obstacle(
                    found.name, found.problem, found.remedy, found.refuse, line
                ) from None

    def _refuse_scratch(self, value: Any) -> None:
        scratch = self.guard.scratch
        for obj in objects.walk([value], stop=objects.is_sealed) if scratch else ():
            for part in (obj, twins.base_of(obj)):
                if id(part) in scratch and objects.is_data(part):
                    name = scratch.route(part)[0]
                    problem = f"it keeps `{name}`, or a part of it, which is private to each worker"
                    raise Obstacle(name, problem, "Keep a copy of it instead.", True)

    def _inspect(self, obj: Any) -> Any:
        if objects.is_a(obj, "torch", "Tensor") and obj.grad_fn is not None:
            problem = (
                "{carried} would get a tensor with a grad_fn, and gradients cannot cross processes"
            )
            remedy = (
                "Use .item() or .detach() on the tensor, or put the loop under torch.no_grad()."
            )
            raise Obstacle("", problem, remedy, True)
        made_here = type(obj) is types.FunctionType and obj.__globals__ is self.namespace
        if made_here and (names := self.program.absent & {*names_in(obj.__code__).reads}):
            problem = f"it keeps a function that reads `{min(names)}` whenever it is called"
            remedy = f"Bind the value as a default: {min(names)}={min(names)}."
            raise Obstacle(min(names), problem, remedy, False, obj.__code__.co_firstlineno)
        return obj

    # What the generated code calls.

    def emit(self, event: Event) -> bool:
        if self._running:
            self.details()
            self.tape.append(event)
        return self._running

    def operand(self, value: Any, line: int, name: str = "") -> Any:
        """The tape is pickled after the iteration, so the value must not change until then."""
        if type(value) in ATOMS or is_simple((value,)):
            return value
        self._lines.setdefault(id(value), line)
        if (later := self.program.later.get(line)) is not None:
            label = f"`{name}`" if name else "a value"
            self._exposed.append((Watch(self.guard.shared).add(label, value), line))
            record = self.details()
            if self.program.deep and self._is_held(value, later):
                record.exposed[len(self.tape)] = line
        return value

    def _is_held(self, value: Any, names: Iterable[str]) -> bool:
        """Whether any part of the value can be reached through these names."""

        def parts(roots: Iterable[Any]) -> set[int]:
            inside = objects.walk(roots, stop=lambda obj: id(obj) in self.guard.shared)
            both = (part for obj in inside for part in (obj, twins.base_of(obj)))
            return {id(part) for part in both if part is not None and objects.is_data(part)}

        return not parts([value]).isdisjoint(parts(map(self.namespace.get, names)))

    def lend(self, names: list[str], line: int) -> dict[str, Any]:
        values = {}
        for name in names:
            if name in self.namespace:
                values[name] = self.operand(self.namespace[name], line, name)
            elif name in self.program.doubtful:
                self.stop(_earlier_value(name, line))
        return values

    def hand_over(self, depths: dict[str, float], others: list[str], line: int) -> dict[str, Any]:
        """``depths`` says how far into each value the notebook will write."""
        values = self.lend(list(depths), line)
        exposed = self.details().exposed
        exposed.pop(len(self.tape), None)
        namespace = self.namespace
        for name, value in values.items():
            del namespace[name]
            written = [o for o in objects.walk([value], depths[name]) if objects.is_data(o)]
            parts = [p for obj in written for p in (obj, twins.base_of(obj)) if p is not None]
            ids = set(map(id, parts))
            if known := [obj for obj in parts if id(obj) in self.guard.shared]:
                self.stop(guard.changed(Change(self.guard.shared.route(known[0])[0], None, False)))
            for at in list(exposed):  # From here on, a change to it is expected.
                if not ids.isdisjoint(map(id, objects.walk([self.tape[at]]))):
                    del exposed[at]
            for other in others if ids else ():
                held = objects.walk([namespace.get(other)])
                if any(id(obj) in ids or id(twins.base_of(obj)) in ids for obj in held):
                    problem = f"it changes `{name}`, which `{other}` also refers to"
                    self.stop(Obstacle(name, problem, "", False, line))
        return values

    def peek(self, name: str, indexer: str) -> _Peeking:
        return _Peeking(self, name, indexer)

    def ends(self) -> None:
        self.details().last = True

    def deleted(self, names: list[str]) -> None:
        self.details()
        self._deleted.update(names)

    def caught(self, name: str | None) -> None:
        error = sys.exc_info()[1]
        if isinstance(error, NameError) and error.name in self.program.absent:
            self.stop(_earlier_value(str(error.name), 0))
        if name:
            self.deleted([name])

    def raised(self) -> None:
        self.caught(None)
        if (error := sys.exc_info()[1]) is not self._raised:
            self._raised = error
            self.emit(Event("raise", error))

    def handling(self) -> None:
        self._raised = None

    def left_context(self) -> None:
        """If an exception is on the tape, the context manager has swallowed it."""
        if self._raised is not None:
            self._raised = None
            self.mark("swallowed")

    def mark(self, text: str) -> None:
        self.emit(Event("mark", text))

    # After the loop.

    def answer(self, question: Question) -> Answer:
        if self.unchecked and not question.values:
            self._check()
        lasts = {name: self.history.last(name, limit) for name, limit in question.limits.items()}
        found: dict[str, Any] = {name: last[0] for name, last in lasts.items()}
        if question.values:
            atlases = [self.guard.shared]
            for index, _, stretch in lasts.values():
                if stretch and index >= question.items_from:
                    atlases += filter(None, [stretch.items.get(index - stretch.start)])
                if stretch and stretch.tapes and index in question.tapes:
                    tape = _bodies(stretch.tapes[index - stretch.start])
                    atlases.append(
                        Atlas().add(("tape", index), tape, depth=3, skip=self.guard.shared)
                    )
            values = [self._sendable(value, atlases) for _, value, _ in lasts.values()]
            values = twins.detach(values, atlases, _without_graph, self.namespace)
            found = dict(zip(lasts, values, strict=True))
        return Answer(os.getpid(), self._chunks, self.obstacle, self.guard.caches, found)

    def _sendable(self, value: Any, atlases: list[Atlas]) -> Any:
        try:
            trial = twins.detach([value], atlases, _without_graph, self.namespace)
        except Exception:
            return Blank.LOST
        return value if Pickler(Discard(), self.replica.tokens).can_pickle(trial) else Blank.LOST


def _bodies(tape: list[Any]) -> list[Any]:
    return [entry.body if type(entry) is Event else entry for entry in tape]


def _skip(_: Any) -> None:
    return None


def _without_graph(obj: Any) -> Any:
    return obj.detach() if objects.is_a(obj, "torch", "Tensor") and obj.grad_fn else obj


def _earlier_value(name: str, line: int) -> Obstacle:
    problem = f"it needs the value of `{name}` from an earlier iteration"
    return Obstacle(name, problem, f"Set `{name}` in every iteration.", False, line)
