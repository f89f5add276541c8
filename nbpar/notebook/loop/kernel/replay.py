"""Feeds tapes to the notebook's program, one iteration after another."""

from __future__ import annotations

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbpar.notebook.loop import output
from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import is_kernel_only
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.iteration_log import (
    CannotSplit,
    ChunkResult,
    Conflict,
    IterationLog,
    LogEvent,
    bodies,
)
from nbpar.notebook.loop.tracking import object_refs, object_state
from nbpar.notebook.loop.tracking.snapshot import Snapshot, same

from .items import LoopItems
from .undo import Undo

_SHAPES = 8

#: Gives an iteration's next value.
LogReader = Callable[[], Any]


def _undo_for(plan: Plan, namespace: dict[str, Any]) -> Undo:
    analysis, used = plan.analysis, plan.programs.used_in_kernel
    undo = Undo(namespace, analysis.bound.union(*(analysis.reachable(name).sets for name in used)))
    reached = used if plan.programs.workers.may_mutate else used & analysis.carried.keys()
    for name in sorted(reached & namespace.keys() - (analysis.bound - analysis.carried.keys())):
        if is_kernel_only(namespace[name]):
            undo.lasting.add(name)
        else:
            undo.save(name, namespace[name])
    return undo


class Replay:
    """The generated code knows it as ``__run``."""

    def __init__(self, plan: Plan, items: LoopItems, namespace: dict[str, Any]) -> None:
        self._plan, self._items, self._namespace = plan, items, namespace
        self._program = program = plan.programs.workers
        #: The last tape of each length, and so of each path through the body, with its index.
        #: A temporary that was stored there is the same object when it comes back.
        self.recent: dict[int, tuple[int, list[Any]]] = {}
        #: The last line that could have left the loop.
        self.break_line = 0
        #: The last exception that came from a tape.
        self.raised: BaseException | None = None
        #: The last iteration that changed its item.
        self.patched = -1
        #: The iterations that have been handed out, and those of them that are yet to begin.
        self._given = 0
        self._waiting: Iterator[LogReader] = iter(())
        self._log: list[Any] = []
        self._at = self._last_value = 0
        self._patches: list[tuple[int, object_state.Patch]] = []
        self._still_used: list[tuple[Snapshot, int]] = []
        self._worker_broke = self._items_saved = False
        self._used: set[int] = set()
        self._roots = {
            **namespace,
            object_refs.DATASET: items.dataset,
            object_refs.MEMBERS: items.members,
        }
        self._members: dict[int, Any] = {}
        self._undo = _undo_for(plan, namespace)
        #: The objects that the workers read, and that the notebook's part could get at.
        self._shared = Snapshot()
        self._fixed = {
            n: namespace[n] for n in program.common if program.may_mutate and n in namespace
        }
        for name, value in self._fixed.items():
            self._shared.add(name, value, code=True)

    @property
    def begun(self) -> int:
        """How many iterations have begun to take effect."""
        return self._given - operator.length_hint(self._waiting)

    def undo(self) -> set[str]:
        """Undoes the iterations. Returns the names of what could not be put back."""
        self._undo.restore()
        opens = {"open"} & {n for node in self._plan.split.kept for n in syntax.reads(node)}
        return (self._undo.lasting | opens) - self._plan.hidden

    def find(self, route: object_refs.ObjectPath) -> Any:
        key, may_mutate = route[0], self._program.may_mutate
        if key[0] == "tape":
            root = bodies(dict(self.recent.values())[key[1]])
        elif isinstance(key, tuple):
            root = self._items[key[1]]
            self._used.add(key[1])
            if may_mutate:
                self._save_items()
        else:
            root = self._roots[key]
        item_names = isinstance(key, str) and key not in self._plan.split.read_early
        found = object_refs.follow(root, route[1:], self._members if item_names else {})
        if item_names and may_mutate and id(found) not in self._shared.seen:
            self._shared.add(key, found)
            self._undo.save(key, found)
        return found

    def _save_items(self) -> None:
        if not self._items_saved:
            self._items_saved = True
            self._undo.save(self._plan.source.brief(self._plan.loop.iter), self._items.value)

    def check_shared(self) -> None:
        names = [change.label for change in self._shared.changes(caches=True)]
        names += [n for n, v in self._fixed.items() if not same(v, self._namespace.get(n))]
        if names:
            raise Conflict(
                f"its part in the notebook changes `{names[0]}`, which the workers read",
                "Store a copy, so that the carried state and what the workers read are apart.",
                self._plan.line_of(names[0].partition(".")[0]),
            )

    def readers(self, seal: ChunkResult) -> Iterator[LogReader]:
        """A function for each of the chunk's iterations."""
        if seal.logs is None:
            self._given += seal.done
            self._waiting = itertools.repeat(iter(seal.values).__next__, seal.done)
            return self._waiting
        plain = self._items.are_simple and not seal.has_events
        return map(self._plain, seal.logs) if plain else self._eventful(seal.logs)

    def _plain(self, log: list[Any]) -> LogReader:
        self.recent[len(log) % _SHAPES] = self._given, log
        self._given += 1
        return iter(log).__next__

    def _eventful(self, logs: list[Any]) -> Iterator[LogReader]:
        for log in logs:
            self._begin(log if type(log) is IterationLog else IterationLog(log))
            yield self._take
            self._finish()

    def _begin(self, record: IterationLog) -> None:
        index, may_mutate = self._given, self._program.may_mutate
        for peek in record.early_reads:
            if not peek.holds(self._namespace):
                problem = f"it reads an element of `{peek.name}` that an earlier iteration sets"
                raise CannotSplit(peek.name, problem)
        if not all(object_state.fits(patch) for _, patch in record.patches):
            raise CannotSplit("", "it changes the shape or type of its item")
        self._items.confirm(
            index, used=index in self._used, writing=may_mutate or self.patched >= 0
        )
        self._used.discard(index)
        self._given, self._log, self._at = index + 1, record.entries, 0
        self.recent[len(self._log) % _SHAPES] = index, self._log
        self._patches, self._still_used = record.patches[::-1], []
        if record.patches:
            self._save_items()
            self.patched = index
        if may_mutate and record.still_used:
            self._last_value = max(at for at, e in enumerate(self._log) if type(e) is not LogEvent)
            self._still_used = [
                (Snapshot().add("", self._log[at]), line) for at, line in record.still_used.items()
            ]

    def _patch(self) -> None:
        while self._patches and self._patches[-1][0] <= self._at:
            object_state.apply(self._patches.pop()[1])

    def _take(self) -> Any:
        while True:
            if self._patches:
                self._patch()
            entry = self._log[self._at]
            self._at += 1
            if type(entry) is not LogEvent:
                if self._still_used and self._at > self._last_value:
                    self._check_still_used()
                return entry
            self._play(entry)

    def _check_still_used(self) -> None:
        for snapshot, line in self._still_used:
            if snapshot.changes():
                raise Conflict(
                    "the notebook changes a value from this line, while the worker goes on with "
                    "its own copy",
                    "Finish changing the value before storing it.",
                    line,
                )

    def _finish(self) -> None:
        if self._program.last_line in self._program.later:
            self._check_still_used()
        while self._at < len(self._log):
            self._patch()
            self._at += 1
            # Values are left over after a `continue` that the notebook decided on.
            if type(entry := self._log[self._at - 1]) is LogEvent:
                self._play(entry)
        self._patch()

    def _play(self, event: LogEvent) -> None:
        if event.kind == "raise":
            self._check_still_used()  # The stale copy may be what failed.
            self.raised = event.body
            raise event.body
        if event.kind == "lend":
            self._namespace.update(event.body)
        elif event.kind != "mark":
            output.play(event)

    # What the generated code calls.

    def breaking(self, line: int, by_worker: bool) -> None:
        """Called before each statement that may leave the loop."""
        self.break_line, self._worker_broke = line, by_worker

    def handling(self, line: int) -> None:
        error = sys.exc_info()[1]
        if error is not None and error is not self.raised:
            raise _out_of_step(error, "except", line)

    def seek(self, mark: str) -> None:
        """A `finally` block runs even if the notebook left the `try` before the worker did."""
        for at in range(self._at, len(self._log)):
            if self._is_mark(at, mark):
                self._at = at + 1
                return

    def _is_mark(self, at: int, mark: str) -> bool:
        entry = self._log[at] if at < len(self._log) else None
        return type(entry) is LogEvent and entry.kind == "mark" and entry.body == mark

    @contextlib.contextmanager
    def context(self, line: int) -> Iterator[None]:
        """Swallows what the worker's manager swallowed. One that is not known has a ``line``."""
        try:
            yield
        except BaseException as error:
            if error is not self.raised:
                if line:
                    raise _out_of_step(error, "with", line)  # noqa: B904
                raise
            at = self._at
            while at < len(self._log) and getattr(self._log[at], "kind", "") in output.KINDS:
                at += 1
            if not self._is_mark(at, "swallowed"):
                raise

    def after_break(self) -> None:
        """What a worker did on its way out of the loop, such as leaving a `with` block."""
        if self._worker_broke:
            self._finish()


def _out_of_step(error: BaseException, keyword: str, line: int) -> BaseException:
    if isinstance(error, (Conflict, KeyboardInterrupt)):
        return error
    conflict = Conflict(
        f"this `{keyword}` cannot handle the {type(error).__name__} above, which the notebook "
        "raised after the worker had gone on",
        "Move the statement that raised it out of the block.",
        line,
    )
    conflict.__cause__ = error
    return conflict
