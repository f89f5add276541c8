"""Runs one loop: hands out the items, and lets each iteration take effect in its turn.

An iteration takes effect only once its worker has checked that the notebook's objects are as
they arrived. So whenever an obstacle turns up, the notebook is as a serial loop would have left
it after some number of iterations: either none, and the loop can be refused, or more, and the
rest can be run here.
"""

from __future__ import annotations

import ast
import contextlib
import time
import types
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Any, NamedTuple

from ... import units
from ...errors import LoopError, TransferError, add_note, warn
from ...runtime import reporter
from ...runtime.options import Options
from ...runtime.run import Run
from ...runtime.scheduler import Scheduler
from ...runtime.tasks import Task
from . import serial, summary, syntax, twins
from .crew import Crew
from .history import Blank
from .items import Items, Unrecoverable
from .iterations import Iterations
from .orders import Question
from .plan import Plan, refusal
from .replay import Replay
from .tape import Obstacle, Seal

#: Seconds of work before anything takes effect, so that most refusals leave no trace.
_HOLD = 1.0
#: The share of the time that the notebook's own checks may take.
_CHECK_SHARE = 0.05


class _Block(NamedTuple):
    results: list[Any]
    seal: Seal


class Driver:
    def __init__(self, plan: Plan, value: Any, namespace: dict[str, Any], options: Options) -> None:
        self.plan, self.namespace, self.options = plan, namespace, options
        self.items = items = Items(plan, value, namespace)
        self.replay = Replay(plan, items, namespace)
        arguments = [] if items.dataset is None else [(items.dataset, "dataset")]
        task = Task(Iterations(plan.program, items.members, items.dataset), namespace, arguments)
        size = min(options.worker_count, items.feed.length or options.worker_count)
        self.run = Run(task, size, options, ranked=False, name=items.feed.name)
        self.crew = Crew(self.run)
        self._pending: deque[_Block] = deque()
        #: By worker, the last of its chunks after which it found nothing changed.
        self._checked: dict[int, int] = {}
        self._check_due = 0.0
        self._lost: list[str] = []
        self._seconds_here = 0.0
        self._between_iterations = False

    def execute(self) -> bool:
        """Returns whether the loop ran to its end, and so whether its `else` is due."""
        try:
            completed, obstacle = self._in_parallel()
            if obstacle:
                return self._finish_here(obstacle)
            if completed and self.items.witness is not None:
                completed = self._serially(self.items.witness)  # items that the loop added
        except Unrecoverable as error:
            raise self._too_late(*error.args) from error.__cause__
        finally:
            twins.finders.pop(self.run.origin, None)
            self.items.close()
        self._report()
        return completed

    def _in_parallel(self) -> tuple[bool, Obstacle | None]:
        if self.items.feed.exhausted:
            return True, None
        twins.finders[self.run.origin] = self.replay.find
        lazy = bool(syntax.breaks(self.plan.loop.body)) or not (
            self.items.inert or self.items.feed.sliceable
        )
        scheduler = Scheduler(self.run, self.items.feed, lazy=lazy)
        completed, obstacle = False, None
        with self.run, contextlib.closing(self._iterations(scheduler)) as iterations:
            try:
                completed = self._replay(iterations)
            except Obstacle as found:
                obstacle = found
            except Unrecoverable:
                raise
            except KeyboardInterrupt as error:
                self._note_progress(error, "Its temporaries were not brought back.")
                raise
            except BaseException as error:
                self.replay.check_shared()
                self._bring_back(self._line_of_own(error), failed=True)
                self._note_failure(error)
                raise
            self.replay.check_shared()
            self._bring_back(0 if completed or obstacle else self.replay.break_line, failed=False)
        return completed, obstacle

    def _replay(self, iterations: Iterator[Callable[[], Any]]) -> bool:
        program = types.FunctionType(self.plan.replay, self.namespace)
        try:
            completed = bool(program(iterations, self.namespace.update, self.replay))
        except RuntimeError as error:
            # A StopIteration becomes this on its way out of a generator.
            stop = self.replay.raised
            if isinstance(stop, StopIteration) and error.__cause__ is stop:
                raise stop from None
            raise
        self.replay.after_break()
        return completed

    # Results, in order and once they are known to be sound.

    def _iterations(self, scheduler: Scheduler) -> Generator[Callable[[], Any], None, None]:
        hold = 0 if self.plan.program.breaks else _HOLD
        obstacle = None
        for results in scheduler.blocks():
            seal: Seal = results[0]
            results[0] = seal.first
            self.crew.heard.add(seal.worker)
            self.crew.caches |= seal.caches
            if obstacle := seal.obstacle:
                break
            self._checked[seal.worker] = max(seal.checked, self._checked.get(seal.worker, 0))
            self._pending.append(_Block(results, seal))
            if seal.ends:
                break
            if self.run.busy >= hold and time.monotonic() >= self._check_due:
                yield from self._release()
        obstacle = obstacle or self._check_workers()
        if obstacle and obstacle.refuse and not self.replay.begun:
            raise obstacle
        yield from self._release()
        if obstacle:
            raise obstacle
        self._between_iterations = True
        try:
            scheduler.raise_failure()
        except TransferError as error:
            what = str(error).partition("\n")[0].rstrip(".")
            detail = "".join(str(error).splitlines()[1:2]).strip()
            raise Obstacle("", f"{what[0].lower()}{what[1:]}", detail, False) from None
        if self._pending:
            raise Obstacle("", "a worker was lost before it could vouch for its results", "", False)

    def _is_sound(self, block: _Block) -> bool:
        return self._checked[block.seal.worker] >= block.seal.number

    def _check_workers(self) -> Obstacle | None:
        if all(map(self._is_sound, self._pending)):
            return None
        found = None
        for worker, answer in self.crew.ask(Question({})).items():
            if answer.obstacle is None:
                self._checked[worker] = answer.checked
            elif any(b.seal.worker == worker and not self._is_sound(b) for b in self._pending):
                found = answer.obstacle
        return found

    def _release(self) -> Iterator[Callable[[], Any]]:
        began = time.monotonic()
        self.items.check_source()
        self.replay.check_shared()
        now = time.monotonic()
        self._check_due = now + (now - began) / _CHECK_SHARE if now - began > 1e-3 else 0
        while self._pending and self._is_sound(self._pending[0]):
            results, seal = self._pending.popleft()
            before, began = self.replay.begun, time.monotonic()
            try:
                yield from self.replay.takes(results, seal.eventful)
            finally:
                self._seconds_here += time.monotonic() - began
                if self.items.bar is not None:
                    self.items.bar.update(self.replay.begun - before)

    # The end of the loop.

    def _bring_back(self, line: int, *, failed: bool) -> None:
        """Give the temporaries their last values. The last iteration stopped at ``line``, if any."""
        plan, last = self.plan, self.replay.begun - 1
        if last < 0:
            return
        limits, values = {}, {}
        for name in plan.program.temporaries + plan.program.passing:
            later = [at > line for at in plan.binding_lines(name)] if line else [False]
            if (
                name in plan.split.passes
                and plan.loop.body[plan.split.passes[name][0]].lineno <= line
            ):
                continue
            if failed and any(later) and not all(later):
                values[name] = Blank.LOST  # The worker had gone past the line that failed.
            elif name not in plan.program.passing:
                limits[name] = last - all(later)
        if limits:
            tapes = frozenset(index for index, _ in self.replay.recent.values())
            values |= self.crew.temporaries(limits, tapes, self.items.first_kept(last))
        if any(value is Blank.LOST for value in values.values()) and self.items.dataset is None:
            with contextlib.suppress(Exception):  # Unpacking it may be what failed.
                values |= plan.unpack(self.items[last])
        for name, value in values.items():
            if isinstance(value, Blank):
                self.namespace.pop(name, None)
            else:
                self.namespace[name] = value
        self._lost = sorted(
            n for n, v in values.items() if v is Blank.LOST and n not in plan.hidden
        )

    def _line_of_own(self, error: BaseException) -> int:
        """Where the notebook's program raised this, if it did."""
        link = error.__traceback__
        while link and link.tb_frame.f_code is not self.plan.replay:
            link = link.tb_next
        own = error is not self.replay.raised and not self._between_iterations
        return link.tb_lineno if link and own else 0

    def _note_failure(self, error: BaseException) -> None:
        if self._between_iterations:
            self._note_progress(error, "")
            error.with_traceback(self._without_replay(error.__traceback__))
        else:
            index = self.replay.begun - 1
            add_note(error, f"Raised on {self.items.feed.name(index, self.items[index])}.")
            if error is self.replay.raised:
                error.with_traceback(self._without_replay(error.__traceback__))
        if self._lost:
            add_note(error, f"nbpar: {summary.unset(self._lost)}.")
        source, ahead = self.plan.loop.iter, self.items.taken_beyond(self.replay.begun)
        if ahead and isinstance(source, ast.Name):
            add_note(error, f"{units.count(ahead, 'more item')} had been taken from `{source.id}`.")

    def _without_replay(self, link: types.TracebackType | None) -> types.TracebackType | None:
        """The worker's frames, without the statement that happened to be reading the tape."""
        start = link
        while link:
            if link.tb_frame.f_code is self.plan.replay:
                start = link.tb_next
            link = link.tb_next
        return start

    def _note_progress(self, error: BaseException, more: str) -> None:
        count = self.replay.begun
        done = f"The loop's first {units.count(count, 'iteration')} took effect. {more}"
        add_note(error, done.strip() if count else "None of the loop's iterations took effect.")

    def _finish_here(self, obstacle: Obstacle) -> bool:
        plan, begun = self.plan, self.replay.begun
        line = obstacle.line or plan.line_of(obstacle.name)
        problem = obstacle.problem.replace("{carried}", plan.carried_on(line))
        if obstacle.refuse and not begun:
            raise refusal(plan.source, line, problem, obstacle.remedy) from None
        rest = self.items.rest(begun)
        which = f"From iteration {begun} on, the loop" if begun else "The loop"
        warn(
            f"{which} is not parallel, because of line {line}: {problem}. It runs in the notebook, "
            f"which repeats what the workers had begun. {obstacle.remedy}".strip()
        )
        return self._serially(rest)

    def _serially(self, items: Iterator[Any]) -> bool:
        plan, start = self.plan, self.replay.begun
        return serial.run(
            plan.source, plan.loop, items, self.namespace, self.options, start, self.items.bar
        )

    def _too_late(self, problem: str, remedy: str) -> LoopError:
        source, line, count = self.plan.source, self.plan.loop.lineno, self.replay.begun
        if not count:
            return refusal(source, line, problem, remedy)
        return LoopError(
            f"the loop on line {line} cannot be split: {problem}.\n    {source.line(line)}\n"
            f"  This showed only after {units.count(count, 'iteration')} had taken effect, so set "
            f"up the loop's variables again. {remedy}"
        )

    def _report(self) -> None:
        if not self.replay.begun:
            return
        busy = self._seconds_here > max(0.5, self.run.elapsed / 2)
        text = summary.line(
            self.plan,
            self.replay.begun,
            len(self.crew.heard),
            self._seconds_here if busy else None,
            self._lost,
            self.crew.caches,
        )
        reporter.choose(quiet=self.options.quiet).hint(text)
