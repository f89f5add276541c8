"""Runs one loop: hands out the items, and lets each iteration take effect in its turn.

A chunk takes effect only once its worker has checked that the notebook's objects are as they
arrived. So whenever an obstacle turns up, the notebook is as a serial loop would have left it
after some number of iterations: either none, and the loop can be refused, or more, and the rest
can be run here.
"""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
import time
import types
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any

from nbpar import units
from nbpar.errors import LoopError, TransferError, add_note
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.iteration_log import ChunkResult
from nbpar.notebook.loop.messages import LastValuesQuery, NoValue
from nbpar.notebook.loop.tracking import files, object_refs
from nbpar.notebook.loop.worker.iterations import Iterations
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.transfer import gc_pause
from nbpar.transfer.reducers.tracebacks import line_of

from . import serial, summary, temporaries
from .fetch_last import LastValueFetcher
from .items import LoopItems
from .refusals import refusal
from .replay import LogReader, Replay

#: Seconds of work before anything takes effect, so that most refusals leave no trace.
_HOLD = 1.0
#: The share of the time that the notebook's own checks may take.
_CHECK_SHARE = 0.05


class LoopRunner:
    @gc_pause.paused
    def __init__(
        self, plan: Plan, value: Any, namespace: dict[str, Any], options: Options, lease: Lease
    ) -> None:
        self.plan, self.namespace, self.options = plan, namespace, options
        self.items = items = LoopItems(plan, value)
        self.replay = Replay(plan, items)
        arguments = [] if items.dataset is None else [(items.dataset, "dataset")]
        task = Task(Iterations(items.program, items.members, items.dataset), namespace, arguments)
        lazy = plan.outline.breaks or not (items.in_memory or items.feed.sliceable)
        self.driver = WorkerDriver(task, ItemScheduler(items.feed, lazy=lazy), options, lease)
        self.run, self.fetcher = self.driver.run, LastValueFetcher(self.driver)
        self._files = files.FileRegister(map(namespace.get, plan.programs.used_in_kernel))
        self._pending: deque[ChunkResult] = deque()
        self._caches: set[str] = set()
        #: The last iteration of the latest chunk, and the temporaries that came with it.
        self._small_values: tuple[int, dict[str, Any]] = -1, {}
        self._check_due = self._seconds_here = 0.0
        self._lost: list[str] = []
        #: Whether an error would come from the run itself, and not from an iteration's replay.
        self._between_iterations = True

    def execute(self) -> bool:
        """Returns whether the loop ran to its end, and so whether its `else` is due."""
        try:
            completed, cannot_split = self._in_parallel()
            if cannot_split:
                return self._finish_here(cannot_split)
            if completed and self.items.serial_items is not None:
                completed = self._serially(self.items.serial_items)  # items that the loop added
        except Conflict as conflict:
            raise self._take_back(conflict) from conflict.__cause__
        finally:
            object_refs.finders.pop(self.run.sender, None)
            self._files.close()
            self.items.close()
        if self.replay.begun and not self.options.quiet:
            busy = self._seconds_here > max(0.5, self.run.elapsed / 2)
            counts = self.replay.begun, len(self.fetcher.heard)
            differences = summary.differences(self._caches, self._files.out_of_order, self._lost)
            summary.show(self.plan, *counts, self._seconds_here * busy, differences)
        return completed

    def _in_parallel(self) -> tuple[bool, CannotSplit | None]:
        if self.items.feed.exhausted:
            return True, None
        object_refs.finders[self.run.sender] = self.replay.find
        return self.driver.execute(self._consume)

    def _consume(self) -> tuple[bool, CannotSplit | None]:
        completed, cannot_split = False, None
        with contextlib.closing(self._chunks()) as chunks:
            try:
                completed = self._replay(itertools.chain.from_iterable(chunks))
            except CannotSplit as found:
                cannot_split = found
            except Conflict:
                raise
            except KeyboardInterrupt as error:
                self._note_progress(error, "The variables that only workers set are as before.")
                raise
            except BaseException as error:
                self._stop(line := self._line_of_own(error), failed=True)
                self._note_failure(error, line)
                raise
            self._stop(0 if completed or cannot_split else self.replay.break_line, failed=False)
        return completed, cannot_split

    def _replay(self, iterations: Iterator[LogReader]) -> bool:
        program = types.FunctionType(self.plan.programs.replay, self.namespace)
        try:
            with files.reporting_opens(self.namespace, self._opening):
                completed = bool(program(iterations, self.namespace.update, self.replay))
        except RuntimeError as error:
            # A StopIteration becomes this on its way out of a generator.
            stop = self.replay.raised
            if isinstance(stop, StopIteration) and error.__cause__ is stop:
                raise stop from None
            raise
        self.replay.after_break()
        return completed

    def _opening(self, path: str, use: int) -> None:
        self._files.note(path, use, self.replay.begun - 1)

    def _chunks(self) -> Generator[Iterator[LogReader], None, None]:
        hold = 0 if self.items.program.break_lines else _HOLD
        cannot_split = None
        for _, results in self.driver.blocks():
            seal = ChunkResult(*results[0])
            self.fetcher.heard.add(seal.worker)
            self._caches |= seal.caches
            if cannot_split := seal.cannot_split:
                break
            for opening in seal.opened:
                self._files.note(*opening, seal.worker)
            self._pending.append(seal)
            if seal.ends:
                break
            if self.run.workers.busy_seconds >= hold and time.monotonic() >= self._check_due:
                yield from self._release()
        if cannot_split and cannot_split.refuse and not self.replay.begun:
            raise cannot_split
        yield from self._release()
        if cannot_split:
            raise cannot_split
        try:
            self.driver.raise_failure()
        except TransferError as error:
            what = str(error).partition("\n")[0].rstrip(".")
            detail = "".join(str(error).splitlines()[1:2]).strip()
            detail = re.sub(r"^result\S* is", "It holds", detail)  # a route into the seal
            raise CannotSplit(f"{what[0].lower()}{what[1:]}", detail) from None

    def _release(self) -> Iterator[Iterator[LogReader]]:
        began = time.monotonic()
        self.items.lookahead.check_side_effects()
        self.replay.check_shared()
        now = time.monotonic()
        self._check_due = now + (now - began) / _CHECK_SHARE if now - began > 1e-3 else 0
        while self._pending:
            seal, before, began = self._pending.popleft(), self.replay.begun, time.monotonic()
            self._small_values = before + seal.done - 1, seal.small_values or {}
            try:
                self._between_iterations = False
                yield self.replay.readers(seal)
                self._between_iterations = True
            finally:
                self._seconds_here += time.monotonic() - began
                if self.items.bar is not None:
                    self.items.bar.update(self.replay.begun - before)

    # The end of the loop.

    def _stop(self, line: int, *, failed: bool) -> None:
        self._files.check()
        self.replay.check_shared()
        if (last := self.replay.begun - 1) < 0:
            return
        plan = self.plan
        values = temporaries.last_values(plan, self.items, self._fetch, last, line, failed=failed)
        for name, value in sorted(values.items()):
            self.namespace[name] = value
            if isinstance(value, NoValue):
                del self.namespace[name]
            if value is NoValue.LOST and name not in plan.hidden:
                self._lost.append(name)

    def _fetch(self, limits: dict[str, int]) -> dict[str, Any]:
        index, small_values = self._small_values
        values = {name: small_values[name] for name in small_values if limits.get(name) == index}
        if rest := {name: limit for name, limit in limits.items() if name not in values}:
            logs = frozenset(index for index, _ in self.replay.recent.values())
            first = 0 if self.items.in_memory else self.replay.begun - 1
            values |= self.fetcher.temporaries(LastValuesQuery(rest, first, logs))
        return values

    def _line_of_own(self, error: BaseException) -> int:
        """Where the notebook's program raised this, if it did."""
        link = error.__traceback__
        while link and link.tb_frame.f_code is not self.plan.programs.replay:
            link = link.tb_next
        own = error is not self.replay.raised and not self._between_iterations
        return line_of(link) if link and own else 0

    def _note_failure(self, error: BaseException, line: int) -> None:
        index = self.replay.begun - 1
        if self._between_iterations:
            self._note_progress(error, "")
        else:
            add_note(error, f"Raised on {self.items.feed.name(index, self.items[index])}.")
        if self._between_iterations or error is self.replay.raised:
            error.with_traceback(self._without_replay(error.__traceback__))
        if (
            self.replay.patched == index
            and self.plan.start_of(line) in self.items.program.inner_lines
        ):
            add_note(error, "nbpar: that item has the changes of the whole inner loop.")
        if self._lost:
            add_note(error, f"nbpar: {summary.unset(self._lost)}.")
        source, ahead = self.plan.loop.iter, self.items.taken_beyond(self.replay.begun)
        if ahead and isinstance(source, ast.Name):
            add_note(error, f"{units.count(ahead, 'more item')} had been taken from `{source.id}`.")

    def _without_replay(self, link: types.TracebackType | None) -> types.TracebackType | None:
        """The worker's frames, without the statement that happened to be reading the tape."""
        start = link
        while link:
            if link.tb_frame.f_code is self.plan.programs.replay:
                start = link.tb_next
            link = link.tb_next
        return start

    def _note_progress(self, error: BaseException, more: str) -> None:
        count = self.replay.begun
        done = f"The loop's first {units.count(count, 'iteration')} took effect. {more}"
        add_note(error, done.strip() if count else "None of the loop's iterations took effect.")

    def _finish_here(self, cannot_split: CannotSplit) -> bool:
        plan, begun = self.plan, self.replay.begun
        line = cannot_split.line or plan.line_of(cannot_split.name)
        problem = cannot_split.problem.replace("{carried}", plan.carried_on(line))
        if cannot_split.refuse and not begun:
            raise refusal(plan.source, line, problem, cannot_split.remedy) from None
        rest = self.items.rest(begun)
        repeats = ", which repeats what the workers had begun"
        summary.warn_of_serial(line, problem, cannot_split.remedy, begun, repeats)
        return self._serially(rest)

    def _serially(self, items: Iterator[Any]) -> bool:
        plan, start = self.plan, self.replay.begun
        return serial.run(
            plan.source, plan.loop, items, self.namespace, self.options, start, self.items.bar
        )

    def _take_back(self, conflict: Conflict) -> LoopError:
        line = conflict.line or self.plan.loop.lineno
        what = self.plan.source, line, conflict.problem, conflict.remedy
        if not self.replay.begun:
            return refusal(*what)
        lasting = summary.listed(self.replay.undo())
        return refusal(*what, f"were undone{lasting and f', except for those on {lasting}'}")
