"""This module runs one split loop, and lets each iteration take effect in its turn.

A chunk takes effect only once its worker has checked that the notebook's objects are as they
arrived. So whenever `CannotSplit` is raised, the notebook is as a serial loop would have left it
after some number of iterations. If that is none, the loop can be refused. Otherwise the rest of it
runs in the kernel.
"""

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
from nbpar.notebook.loop.tracking import files, object_refs
from nbpar.notebook.loop.worker.iterations import LoopTask
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.lease import Lease
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.transfer import gc_pause
from nbpar.transfer.reducers.tracebacks import line_of
from . import serial, summary
from .items import LoopItems
from .refusals import refusal
from .replay import LogReader, Replay
from .temporaries import LastValueFetcher

#: Nothing takes effect before this many seconds of work, so that most refusals leave no trace.
_HOLD = 1.0
#: The kernel's own checks may take this share of the time.
_CHECK_SHARE = 0.05


class LoopRunner:
    """This is one run of a split loop. The workers' results reach the `Replay` through it."""

    @gc_pause.paused
    def __init__(self, plan: Plan, value: Any, options: Options, lease: Lease) -> None:
        self.plan, self.options, namespace = plan, options, plan.namespace
        self.items = items = LoopItems(plan, value)
        self.replay = Replay(plan, items)
        arguments = [] if items.dataset is None else [(items.dataset, "dataset")]
        task = Task(LoopTask(items.program, items.members, items.dataset), namespace, arguments)
        lazy = plan.outline.breaks or not (items.in_memory or items.feed.sliceable)
        # An iteration's log is dropped once it has been replayed.
        scheduler = ItemScheduler(items.feed, lazy=lazy, holds_results=False)
        self.driver = WorkerDriver(task, scheduler, options, lease)
        self.fetcher = LastValueFetcher(plan, items, self.replay, self.driver)
        self._files = files.FileRegister(map(namespace.get, plan.programs.used_in_kernel))
        self._pending: deque[ChunkResult] = deque()
        self._caches: set[str] = set()
        self._check_due = self._kernel_seconds = 0.0
        #: While this is set, an error comes from the run itself, and not from an iteration.
        self._between_iterations = True

    def execute(self) -> bool:
        """Run the loop, and return whether it reached its end, so that its `else` is due."""
        completed, cannot_split = True, None
        try:
            if not self.items.feed.exhausted:
                object_refs.finders[self.driver.run.sender] = self.replay.find
                completed, cannot_split = self.driver.execute(self._consume)
            if cannot_split:
                return self._finish_serially(cannot_split)
            if completed and self.items.serial_items is not None:
                completed = self._serially(self.items.serial_items)  # The loop may have added some.
        except Conflict as conflict:
            raise self._undo(conflict) from conflict.__cause__
        finally:
            object_refs.finders.pop(self.driver.run.sender, None)
            self._files.close()
            self.items.close()
        if self.replay.begun and not self.options.quiet:
            busy = self._kernel_seconds > max(0.5, self.driver.run.elapsed / 2)
            counts, lost = (self.replay.begun, len(self.fetcher.workers)), self.fetcher.lost
            differences = summary.differences(self._caches, self._files.out_of_order, lost)
            summary.show(self.plan, *counts, self._kernel_seconds * busy, differences)
        return completed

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
                self._fail(error)
                raise
            self._stop(0 if completed or cannot_split else self.replay.break_line, failed=False)
        return completed, cannot_split

    def _replay(self, iterations: Iterator[LogReader]) -> bool:
        namespace = self.plan.namespace
        program = types.FunctionType(self.plan.programs.replay, namespace)
        try:
            with files.reporting_opens(namespace, self._note_open):
                completed = bool(program(iterations, namespace.update, self.replay))
        except RuntimeError as error:
            # A StopIteration becomes this on its way out of a generator.
            stop = self.replay.raised
            if isinstance(stop, StopIteration) and error.__cause__ is stop:
                raise stop from None
            raise
        self.replay.after_break()
        return completed

    def _note_open(self, path: str, use: int) -> None:
        self._files.note(path, use, self.replay.begun - 1)

    def _chunks(self) -> Generator[Iterator[LogReader], None, None]:
        """Yield the readers of each chunk, once it is due to take effect."""
        hold = 0 if self.items.program.break_lines else _HOLD
        cannot_split = None
        for _, results in self.driver.blocks():
            result = ChunkResult(*results[0])
            self.fetcher.workers.add(result.worker)
            self._caches |= result.caches
            if cannot_split := result.cannot_split:
                break
            for opening in result.opened:
                self._files.note(*opening, result.worker)
            self._pending.append(result)
            if result.ends:
                break
            if self.driver.run.workers.busy_seconds >= hold and time.monotonic() >= self._check_due:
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
            detail = re.sub(r"^result\S* is", "It holds", detail)  # It is a path into the log.
            raise CannotSplit(f"{what[0].lower()}{what[1:]}", detail) from None

    def _release(self) -> Iterator[Iterator[LogReader]]:
        """Run the kernel's checks, and yield the readers of the pending chunks."""
        began = time.monotonic()
        self.items.lookahead.check_side_effects()
        self.replay.check_shared()
        now = time.monotonic()
        self._check_due = now + (now - began) / _CHECK_SHARE if now - began > 1e-3 else 0
        while self._pending:
            result, before, began = self._pending.popleft(), self.replay.begun, time.monotonic()
            self.fetcher.note_chunk(before, result)
            try:
                self._between_iterations = False
                yield self.replay.readers(result)
                self._between_iterations = True
            finally:
                self._kernel_seconds += time.monotonic() - began
                if self.items.bar is not None:
                    self.items.bar.update(self.replay.begun - before)

    def _stop(self, line: int, *, failed: bool) -> None:
        self._files.check()
        self.replay.check_shared()
        if self.replay.begun:
            self.fetcher.bind(line, failed=failed)

    def _program_frames(self, error: BaseException) -> list[types.TracebackType]:
        """Return the entries of the error's traceback that are in the kernel's program."""
        found, link = [], error.__traceback__
        while link:
            if link.tb_frame.f_code is self.plan.programs.replay:
                found.append(link)
            link = link.tb_next
        return found

    def _fail(self, error: BaseException) -> None:
        """Stop the loop at an error, and add notes that say how far it got."""
        frames, replay, items = self._program_frames(error), self.replay, self.items
        is_own = error is not replay.raised and not self._between_iterations
        self._stop(line := line_of(frames[0]) if frames and is_own else 0, failed=True)
        index = replay.begun - 1
        if self._between_iterations:
            self._note_progress(error, "")
        else:
            add_note(error, f"Raised on {items.feed.name(index, items[index])}.")
        if frames and not is_own:  # Hide the statement that happened to be reading the log.
            error.with_traceback(frames[-1].tb_next)
        if replay.patched == index and self.plan.start_of(line) in items.program.inner_lines:
            add_note(error, "nbpar: that item has the changes of the whole inner loop.")
        if self.fetcher.lost:
            add_note(error, f"nbpar: {summary.unset(self.fetcher.lost)}.")
        source, ahead = self.plan.loop.iter, items.taken_beyond(replay.begun)
        if ahead and isinstance(source, ast.Name):
            add_note(error, f"{units.count(ahead, 'more item')} had been taken from `{source.id}`.")

    def _note_progress(self, error: BaseException, more: str) -> None:
        count = self.replay.begun
        done = f"The loop's first {units.count(count, 'iteration')} took effect. {more}"
        add_note(error, done.strip() if count else "None of the loop's iterations took effect.")

    def _finish_serially(self, cannot_split: CannotSplit) -> bool:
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
        plan, start, bar = self.plan, self.replay.begun, self.items.bar
        return serial.run(plan.source, plan.loop, items, plan.namespace, self.options, start, bar)

    def _undo(self, conflict: Conflict) -> LoopError:
        line = conflict.line or self.plan.loop.lineno
        what = self.plan.source, line, conflict.problem, conflict.remedy
        if not self.replay.begun:
            return refusal(*what)
        lasting = summary.listed(self.replay.undo())
        return refusal(*what, f"were undone{lasting and f', except for those on {lasting}'}")
