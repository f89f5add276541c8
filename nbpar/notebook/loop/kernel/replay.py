"""This module feeds the iteration logs to the kernel's program, one iteration after another."""

import contextlib
import itertools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from nbpar.notebook.loop import output
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.iteration_log import ChunkResult, IterationLog, LogEvent
from nbpar.notebook.loop.tracking import object_state
from nbpar.notebook.loop.tracking.early_reads import MEMBERSHIP
from nbpar.notebook.loop.tracking.snapshot import Snapshot
from .failures import Failures
from .items import LoopItems
from .own_objects import OwnObjects

_RECENT_LOGS = 8
#: Such a function is the kernel program's ``__read``. It returns an iteration's next value.
LogReader = Callable[[], Any]


def _is_error(entry: Any) -> bool:
    return type(entry) is LogEvent and entry.kind == "raise"


class Replay:
    """This reads logs for the kernel's program, which knows it as ``__replay``.

    It confirms what the worker assumed, acts on events, and applies changes to the item.
    """

    def __init__(
        self,
        plan: Plan,
        items: LoopItems,
        failures: Failures,
        before_failing: Callable[[int], None],
    ) -> None:
        self._before_failing = before_failing
        self._items, self._failures, self._namespace = items, failures, plan.namespace
        self._program, self.own = items.program, OwnObjects(plan, items)
        #: These are the last line that could have left the loop, the last exception that came
        #: from a log, and the last iteration that changed its item.
        self.break_line = 0
        self.raised: BaseException | None = None
        self.patched = -1
        #: This many iterations have been given readers, and those in `_waiting` are yet to begin.
        self._given = 0
        self._waiting: Iterator[LogReader] = iter(())
        self._log: list[Any] = []
        self._at = self._last_value = 0
        self._patches: list[tuple[int, object_state.Patch]] = []
        #: A worker goes on using its copy of each of these values, which came from this line.
        self._still_used: list[tuple[Snapshot, Any, int]] = []
        self._worker_broke = False

    @property
    def begun(self) -> int:
        """Return how many iterations have begun to take effect."""
        return self._given - operator.length_hint(self._waiting)

    @property
    def has_read_value(self) -> bool:
        """Return whether the kernel's program may have done anything for the present iteration."""
        return any(type(entry) is not LogEvent for entry in self._log[: self._at])

    def skip_to(self, index: int) -> None:
        """Take the iterations before this one to have had their effect."""
        self._given = index
        for at in range(index) if self._items.serial_items is not None else ():
            self._items.confirm(at, matters=False, may_change=False)

    def readers(self, result: ChunkResult) -> Iterator[LogReader]:
        """Return a reader for each of a chunk's iterations. Plain values are read at C speed."""
        if result.logs is None:
            self._given += result.done
            self._waiting = itertools.repeat(iter(result.values).__next__, result.done)
            return self._waiting
        plain = self._items.are_simple and not result.has_events
        if plain:
            return map(self._plain_reader, result.logs)
        return self._full_readers(result.logs, ends_loop=result.ends)

    def _plain_reader(self, log: list[Any]) -> LogReader:
        self.own.recent[len(log) % _RECENT_LOGS] = self._given, log
        self._given += 1
        return iter(log).__next__

    def _full_readers(self, logs: list[Any], *, ends_loop: bool) -> Iterator[LogReader]:
        for log in logs:
            is_last = ends_loop and log is logs[-1]
            log = log if type(log) is IterationLog else IterationLog(log)
            first = log.entries[0] if log.entries else None
            is_left_out = type(first) is LogEvent and first.kind == "failed"
            if is_left_out or (is_last and any(map(_is_error, log.entries))):
                self._before_failing(self._given)
            self._begin(log)
            if is_left_out:
                index = self._given - 1
                self._failures.add(index, self._items.name(index), *log.entries[0].body)
            else:
                yield self._read
            self._finish()

    def _begin(self, log: IterationLog) -> None:
        index, may_mutate = self._given, self._program.may_mutate
        for read in log.early_reads:
            if not read.is_current(self._namespace):
                problem = f"it reads an element of `{read.name}` that an earlier iteration sets"
                if read.indexer == MEMBERSHIP:
                    problem = f"what `{read.name}` holds depends on how earlier iterations went"
                raise CannotSplit(problem, name=read.name)
        if not all(object_state.fits(patch) for _, patch in log.patches):
            raise CannotSplit("it changes the shape or type of its item")
        for _, patch in log.patches:
            self.own.copies.check_patch(patch)
        matters = index in self.own.items_used or may_mutate or self.patched >= 0
        changes_item = any(id(patch[0]) not in self.own.copies.paths for _, patch in log.patches)
        may_change = changes_item or (may_mutate and index in self.own.items_used)
        self._items.confirm(index, matters=matters, may_change=may_change)
        if may_change:
            self.own.save_item(index)
        self.own.items_used.discard(index)
        self._given, self._log, self._at = index + 1, log.entries, 0
        self.own.recent[len(self._log) % _RECENT_LOGS] = index, log.held()
        self._patches, self._still_used = log.patches[::-1], []
        if changes_item:
            self.patched = index
        if may_mutate and log.still_used:
            self._last_value = max(at for at, e in enumerate(self._log) if type(e) is not LogEvent)
            self._watch_values([(self._log[at], line) for at, line in log.still_used.items()])

    def _watch_values(self, values: list[tuple[Any, int]]) -> None:
        self._still_used = [(Snapshot(figures=False).add("", v), v, line) for v, line in values]

    def _apply_patches(self) -> None:
        """Apply the patches that are due. They are the worker's changes, and so no conflict."""
        if not self._patches or self._patches[-1][0] > self._at:
            return
        self._check_still_used()
        self.own.check_copied()
        while self._patches and self._patches[-1][0] <= self._at:
            self.own.copies.apply(self._patches.pop()[1])
        self._watch_values([(value, line) for _, value, line in self._still_used])
        self.own.watch_copied()

    def _read(self) -> Any:
        while True:
            if self._patches:
                self._apply_patches()
            entry = self._log[self._at]
            self._at += 1
            if type(entry) is not LogEvent:
                if self._still_used and self._at > self._last_value:
                    self._check_still_used()
                return entry
            self._play(entry)

    def _check_still_used(self) -> None:
        for snapshot, _, line in self._still_used:
            if snapshot.changes():
                problem = "the notebook changes a value from this line, while the worker goes on with its own copy"
                raise Conflict(problem, "Finish changing the value before storing it.", line)

    def _finish(self) -> None:
        if self._program.ends_in_worker:
            self._check_still_used()
        while self._at < len(self._log):
            self._apply_patches()
            self._at += 1
            # Values are left over after a `continue` that the kernel decided on.
            if type(entry := self._log[self._at - 1]) is LogEvent:
                self._play(entry)
        self._apply_patches()

    def _play(self, event: LogEvent) -> None:
        if event.kind == "raise":
            self._check_still_used()  # The worker's stale copy may be what failed.
            self.raised = event.body
            raise event.body
        if event.kind == "bind":
            self.own.check_copied()
            self._namespace.update(event.body)
            self.own.watch_copied()
        elif event.kind in output.KINDS:
            output.play(event)

    def _is_mark(self, at: int, mark: str) -> bool:
        entry = self._log[at] if at < len(self._log) else None
        return type(entry) is LogEvent and entry.kind == "mark" and entry.body == mark

    def after_break(self) -> None:
        """Replay what a worker did on its way out of the loop, such as leaving a `with` block."""
        if self._worker_broke:
            self._finish()

    # The generated code calls the remaining methods.

    def may_break(self, line: int, by_worker: bool) -> None:
        self.break_line, self._worker_broke = line, by_worker

    def handling(self, line: int, keyword: str = "except") -> None:
        """Raise `Conflict` if a block would handle an exception that the worker did not see."""
        error = sys.exc_info()[1]
        if error is None or error is self.raised:
            return
        if isinstance(error, (Conflict, KeyboardInterrupt)):
            raise error
        raise Conflict(
            f"this `{keyword}` cannot handle the {type(error).__name__} above, which the notebook "
            "raised after the worker had gone on",
            "Move the statement that raised it out of the block.",
            line,
        ) from error

    def seek(self, mark: str) -> None:
        """Skip to a `finally` block's values, in case the kernel left the `try` early."""
        ahead = (at + 1 for at in range(self._at, len(self._log)) if self._is_mark(at, mark))
        self._at = next(ahead, self._at)

    @contextlib.contextmanager
    def with_block(self, line: int) -> Iterator[None]:
        """Swallow what the worker's manager swallowed. ``line`` is 0 for a known manager."""
        try:
            yield
        except BaseException as error:
            if error is self.raised:
                at = self._at
                while at < len(self._log) and getattr(self._log[at], "kind", "") in output.KINDS:
                    at += 1
                if self._is_mark(at, "swallowed"):
                    return
            elif line:
                self.handling(line, "with")
            raise
