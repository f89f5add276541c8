"""This module runs one split loop, and lets each iteration take effect in its turn.

A chunk takes effect only once its worker has checked that the notebook's objects are as they
arrived. So whenever `CannotSplit` is raised, the notebook is as a serial loop would have left it
after some number of iterations. If that is none, the loop can start again or be refused. Otherwise
the rest of it runs in the kernel.
"""

import ast
import contextlib
import functools
import itertools
import math
import time
import types
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

from nbpar import units
from nbpar.errors import LoopError, add_note
from nbpar.notebook.loop.analysis.comprehensions import RESULT
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.errors import CannotSplit, Conflict
from nbpar.notebook.loop.tracking import files, object_refs
from nbpar.notebook.loop.worker.iterations import LoopTask
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.debugging.failed_items import FATAL_ERRORS
from nbpar.runtime.run.item_scheduler import ItemScheduler
from nbpar.runtime.run.range_scheduler import RangeScheduler
from nbpar.runtime.run.worker_driver import WorkerDriver
from nbpar.transfer import gc_pause
from nbpar.transfer.reducers.tracebacks import line_of
from . import serial, summary
from .chunks import ChunkQueue
from .failed_iterations import FailedIterations
from .failures import Failures
from .items import LoopItems
from .loop_record import LoopRecord, Progress
from .refusals import refusal
from .replay import LogReader, Replay
from .request import LoopRequest
from .temporaries import LastValueFetcher


class LoopRunner:
    """This is one run of a split loop. The workers' results reach the `Replay` through it."""

    @gc_pause.paused
    def __init__(
        self,
        plan: Plan,
        value: Any,
        request: LoopRequest,
        record: LoopRecord | None,
        debugged: ast.For,
    ) -> None:
        """``debugged`` is the form of the loop in which `%nbpar debug` would run an iteration."""
        self.plan, self._request, self._record, namespace = plan, request, record, plan.namespace
        retries, collects = request.retries, request.collects
        program = plan.program._replace(retries=retries, collects=collects)
        program = program._replace(may_skip=program.may_skip or collects)
        self.items = items = LoopItems(plan, value, program)
        self._task = LoopTask(items.program, items.members, items.dataset)
        arguments = [] if items.dataset is None else [(items.dataset, "dataset")]
        lazy = plan.outline.breaks or not (items.in_memory or items.feed.sliceable)
        # An iteration's log is dropped once it has been replayed.
        in_ranges = program.copies and program.copies.repeats and not plan.outline.breaks
        scheduler = (RangeScheduler if in_ranges else ItemScheduler)(
            items.feed,
            lazy=lazy and not in_ranges,
            collect=collects,
            retries=retries,
            holds_results=False,
        )
        task = Task(self._task, namespace, arguments, label=f"the loop on line {plan.loop.lineno}")
        self._failed = FailedIterations(plan, debugged, items, request.options)
        self._failures = Failures(self._failed.add, is_comprehension=RESULT in plan.hidden)
        self.replay = Replay(plan, items, self._failures, self._failed.before_failing)
        used = functools.partial(getattr, self.replay, "begun")
        self.driver = WorkerDriver(task, scheduler, request.options, request.lease, count_used=used)
        self._files = files.FileRegister(map(namespace.get, plan.programs.used_in_kernel))
        self._queue = ChunkQueue(self.driver, items, self.replay, self._files, record, plan)
        self.fetcher = LastValueFetcher(plan, items, self.replay, self.driver, self._queue.workers)
        self._kernel_seconds, self._reused = 0.0, 0
        #: While this is set, an error comes from the run itself, and not from an iteration.
        self._between_iterations = True

    def execute(self) -> summary.Outcome:
        """Run the loop. Raise `CannotSplit` if that shows before any iteration has taken effect."""
        completed, cannot_split, replay = True, None, self.replay
        try:
            self._prepare()
            if not self.items.feed.exhausted:
                object_refs.finders[self.driver.run.sender] = replay.own.find
                completed, cannot_split = self.driver.execute(self._consume)
            if cannot_split and not replay.begun:
                raise cannot_split
            self._note_progress(Progress(replay.begun, has_ended=True, has_temporaries=True))
            if cannot_split:
                return summary.Outcome(self._finish_serially(cannot_split))
            if completed and self.items.serial_items is not None:
                completed = self._serially(self.items.serial_items)  # The loop may have added some.
        except CannotSplit as found:
            cannot_split = found
            raise
        except Conflict as conflict:
            raise self._undo(conflict) from conflict.__cause__
        finally:
            object_refs.finders.pop(self.driver.run.sender, None)
            self._files.close()
            self.items.close(keep_bar=bool(cannot_split) and not replay.begun)
            cannot_split = None  # Its traceback has this frame.
        if self._request.options.quiet:
            return summary.Outcome(completed)
        busy = self._kernel_seconds > max(0.5, self.driver.run.elapsed / 2)
        details = summary.division(
            self.plan, self._kernel_seconds * busy, replay.own.copies.repeated
        )
        details += summary.differences(self._queue.caches, self._files, self.fetcher.lost)
        counts = replay.begun - self._reused, len(self.fetcher.workers), self._reused
        return summary.Outcome(completed, *counts, tuple(details))

    def _prepare(self) -> None:
        items, record = self.items, self._record
        if self.plan.program.copied:
            self.replay.own.copies.check_items(items.lookahead.reached())
        self._task.all_items = items.all_items()
        if record:
            record.start(self.plan, items)
            items.feed.reused = ranges = record.reused_ranges()
            self.driver.scheduler.count_as_done(sum(end - start for start, end in ranges.items()))
            self.fetcher.continue_from(record)
            self._reused = record.continues_at
            self.replay.skip_to(record.continues_at)

    def _note_progress(self, progress: Progress) -> None:
        """List the failures, and keep what `--resume` needs."""
        self._failures.warn()
        if self._failures.lines:
            progress = progress._replace(is_clean=False, has_ended=False)
        if self._record:
            appended = self._files.appended_by_kernel()
            self._record.note_loop(progress, self.replay.own, self.items.digests, appended)

    def _note_stop(self, line: int, *, in_kernel: bool, is_interrupt: bool) -> None:
        """Keep the finished chunks of a loop that has stopped, at a line of the kernel's program."""
        replay = self.replay
        self._queue.keep_the_rest()
        done = max(0, replay.begun - (not self._between_iterations))
        if self._record and in_kernel and not is_interrupt:
            self._record.chunks.drop(done, math.inf)  # The fault may be in what a worker computed.
        is_past_first = replay.has_read_value and not self.plan.is_before_any_effect(line)
        has_begun = in_kernel or is_past_first or replay.patched == done
        is_clean = self._between_iterations or not has_begun
        self._note_progress(Progress(done, is_clean, has_temporaries=not is_interrupt))

    def _consume(self) -> tuple[bool, CannotSplit | None]:
        completed, cannot_split = False, None
        with contextlib.closing(self._chunks()) as readers:
            try:
                completed = self._replay(itertools.chain.from_iterable(readers))
            except CannotSplit as found:
                cannot_split = found
            except Conflict:
                raise
            except KeyboardInterrupt as error:
                self._say_how_far(error, "The variables that only workers set are as before.")
                self._note_stop(0, in_kernel=True, is_interrupt=True)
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
                completed = self._run_program(program, iterations)
        except RuntimeError as error:
            # A StopIteration becomes this on its way out of a generator.
            stop = self.replay.raised
            if isinstance(stop, StopIteration) and error.__cause__ is stop:
                raise stop from None
            raise
        self.replay.after_break()
        return completed

    def _run_program(self, program: types.FunctionType, iterations: Iterator[LogReader]) -> bool:
        """Run the kernel's program. With `--errors collect`, it goes on after an error of its own."""
        while True:
            try:
                return bool(program(iterations, self.plan.namespace.update, self.replay))
            except Exception as error:
                is_ours = isinstance(error, (CannotSplit, Conflict)) or error is self.replay.raised
                if is_ours or self._between_iterations or not self._request.collects:
                    raise
                item = self.items.name(self.replay.begun - 1)
                self._failures.add_partial(self.replay.begun - 1, item, error, program.__code__)

    def _note_open(self, path: str, use: int) -> None:
        self._files.note(path, use, self.replay.begun - 1)

    def _chunks(self) -> Generator[Iterator[LogReader], None, None]:
        """Yield the readers of each chunk that is due."""
        self._failed.follow_seeds(self.driver.run.workers.notebook_seeds)
        for start, result, is_reused in self._queue.due():
            began = time.monotonic()
            self._reused += result.done * is_reused
            self.fetcher.note_chunk(start, result)
            try:
                self._between_iterations = False
                yield self.replay.readers(result)
                self._between_iterations = True
            finally:
                self._kernel_seconds += time.monotonic() - began
                if self.items.bar is not None:
                    self.items.bar.update(self.replay.begun - start)

    def _stop(self, line: int, *, failed: bool) -> None:
        self._files.check()
        self.replay.own.check_shared()
        self._queue.seeding.check()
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
        self._note_stop(line_of(frames[0]) if frames else 0, in_kernel=is_own, is_interrupt=False)
        index = replay.begun - 1
        if self._between_iterations:
            self._say_how_far(error, "")
            for at, failure in self.driver.scheduler.errors.items():
                if failure is error:
                    self._failed.add(at, isinstance(error, FATAL_ERRORS))
        else:
            self._failed.add(index, is_fatal=False)
            add_note(error, f"Raised on {items.name(index)}.")
        if frames and not is_own:  # Hide the statement that happened to be reading the log.
            error.with_traceback(frames[-1].tb_next)
        if replay.patched == index and self.plan.start_of(line) in items.program.inner_lines:
            add_note(error, "nbpar: that item has the changes of the whole inner loop.")
        if self.fetcher.lost:
            add_note(error, f"nbpar: {summary.unset(self.fetcher.lost)}.")
        source, ahead = self.plan.loop.iter, items.taken_beyond(replay.begun)
        if ahead and isinstance(source, ast.Name):
            add_note(error, f"{units.count(ahead, 'more item')} had been taken from `{source.id}`.")

    def _say_how_far(self, error: BaseException, more: str) -> None:
        count = self.replay.begun
        done = f"The loop's first {units.count(count, 'iteration')} took effect. {more}"
        add_note(error, done.strip() if count else "None of the loop's iterations took effect.")

    def located(self, reason: CannotSplit) -> CannotSplit:
        """Return the reason with its line, and with the state that the line updates."""
        line = reason.line or self.plan.line_of(reason.name)
        problem = reason.problem.replace("{carried}", self.plan.carried_on(line))
        return replace(reason, problem=problem, line=line)

    def _finish_serially(self, cannot_split: CannotSplit) -> bool:
        begun, reason = self.replay.begun, self.located(cannot_split)
        if self._record:
            self._record.items = None  # What the kernel does from here on is in no log.
        rest, which = self.items.rest(begun), f"From iteration {begun} on, the loop"
        summary.warn_of_serial(which, reason.line, reason, reason.remedy, repeats=True)
        return self._serially(rest)

    def _serially(self, items: Iterator[Any]) -> bool:
        return serial.run(self._request, self.plan.loop, items, self.replay.begun, self.items.bar)

    def _undo(self, conflict: Conflict) -> LoopError:
        line = conflict.line or self.plan.loop.lineno
        what = self.plan.source, line, conflict.problem, conflict.remedy
        if not self.replay.begun:
            return refusal(*what)
        lasting = summary.listed(self.replay.own.undo())
        return refusal(*what, f"were undone{lasting and f', except for those on {lasting}'}")
