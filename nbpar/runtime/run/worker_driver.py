"""This module drives a run in worker processes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, Protocol

from nbpar import system
from nbpar.errors import ForkBombError, NbparError, add_note
from nbpar.runtime.common import interrupts
from nbpar.runtime.common.background import RunThread
from nbpar.runtime.common.hooks import hooks_of
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import Begin
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.report.timeline import LAST_RUN
from nbpar.runtime.sync import process_state, seed_traces
from nbpar.runtime.sync.libraries.tracker import TRACKER
from nbpar.runtime.sync.supplier import Supplier
from nbpar.system import descriptors
from . import activity, advice, defining, reporter
from .driver import Driver
from .events import Reply, WorkerLost
from .lease import Lease
from .notebook_seeds import NotebookSeeds
from .run import Run
from .scheduler import POLL_SECONDS, Scheduler
from .worker_group import WorkerGroup
from .worker_handle import Phase

#: After a failure, the idle workers get this many seconds to finish cleanly and stay warm.
_END_GRACE_SECONDS = 0.5


class ThreadWork(Protocol):
    """This is the work of a run that has a thread of its own."""

    def on_start(self, driver: WorkerDriver, thread: RunThread) -> None:
        """Note that the thread has started. No interrupt can come between the two."""

    def serve(self, driver: WorkerDriver) -> None:
        """In the thread, call `WorkerDriver.step` until the work is over."""

    def on_end(self, driver: WorkerDriver, error: BaseException | None) -> None:
        """In the thread, after the workers are gone, take what `serve` raised."""


class WorkerDriver(Driver):
    """This drives a run in worker processes."""

    def __init__(
        self,
        task: Task,
        scheduler: Scheduler,
        options: Options,
        lease: Lease,
        *,
        background: bool = False,
        count_used: Callable[[], int] | None = None,
    ) -> None:
        size = lease.backend.size_for(*scheduler.workers_wanted(options.worker_count), options)
        self._task, self.scheduler, self._lease = task, scheduler, lease
        self.sender = lease.new_sender(task, options)
        if scheduler.splits_generators:
            has_seed = options.seed is not None
            self.sender.is_seeded_by_item = lambda g: has_seed or bool(seed_traces.is_seeded(g))
        out = reporter.choose(quiet=options.quiet, background=background, as_job=options.as_job)
        self.reporter, self.title = out, task.title
        self._workers = WorkerGroup(size, lease, options, self.sender, scheduler.feed, out)
        self._workers.shortage.may_shrink = scheduler.may_shrink and options.workers is None
        self.run = Run(self._workers, scheduler, background=background)
        self.seeds = NotebookSeeds(out, background=background)
        #: A caller that may stop within a block gives this, to tell how many items it has used.
        self._count_used = count_used
        self._handed_over = 0
        self._cleanup = contextlib.ExitStack()
        self._wakeup: system.WakeupPipe | None = None
        self._is_open = False

    def _open(self) -> None:
        task, sender, workers, options = self._task, self.sender, self._workers, self.run.options
        if self._is_open:
            return  # A job has opened it ahead.
        self._is_open = True
        TRACKER.update()
        workers.acquire()  # This comes early, so that workers start while the data is pickled.
        budget, backend = POOL.budget_for(options), self._lease.backend
        backend.watch(self.run, self.reporter.hint)
        workers.timeline.had_company = bool(MONITOR.runs)
        MONITOR.watch(self.run)

        costs, held = defining.define(self.run, task, self._cleanup)
        supplier = Supplier(sender, is_open_ended=self.run.background, is_job=options.as_job)
        state = process_state.capture(POOL.modules.locations, supplier.libraries, supplier.setups)
        POOL.modules.warn_of_edits(sender.modules.users)
        self._cleanup.callback(self.seeds.close)
        follows = options.seed is None and self.scheduler.follows_seeds
        split = self.scheduler.splits_generators

        begin = functools.partial(
            Begin,
            process_state=state,
            threads=options.thread_count,
            seed=options.seed,
            notebook_seeds=self.seeds.take(sender.generators, split=split) if follows else {},
            split_generators=split,
            budget=budget,
            kernel_pid=os.getpid(),
            isolated=hooks_of(task.function).isolated,
            profile=options.profile,
            held=held,
        )
        rank_of, size = self.scheduler.rank_info, workers.size
        begins = [begin(number=n, rank=rank_of(n, size)) for n in range(size)]
        # The workers of any other run have time to load while they wait for their first chunk.
        has_work_now = self.scheduler.feed.sliceable and not (self.run.background or options.as_job)
        may_wait = has_work_now and not (backend.remote or task.wrappers)
        workers.begin(begins, supplier, may_wait=may_wait)
        advice.before_run(self.run, costs)
        self.scheduler.start(workers)

    def open_ahead(self, cleanup: contextlib.ExitStack) -> None:
        """Open the run for another thread to drive. ``cleanup`` ends it if that never happens."""
        cleanup.callback(self._abandon)
        self.__enter__()
        self.seeds.advance_all()

    def _close(self, error: BaseException | None) -> None:
        workers = self._workers
        try:
            workers.ending = True
            if isinstance(error, KeyboardInterrupt):
                self._say_where_workers_are(error)
            if not self.run.background:
                self.seeds.advance(self._items_used(error))
            if error is None:
                self._send_end_and_wait(float("inf"))
            elif not (isinstance(error, (KeyboardInterrupt, ForkBombError)) or workers.guard_error):
                self._send_end_and_wait(time.monotonic() + _END_GRACE_SECONDS)
        finally:
            self._release(failed=error is not None and not isinstance(error, GeneratorExit))
        if error is None:
            advice.after_run(self.run, self._task)
            if not self._lease.backend.remote:
                POOL.upgrades.warn_of(report.versions or {} for report in workers.reports)

    def _say_where_workers_are(self, error: KeyboardInterrupt) -> None:
        noun, names_items = self.scheduler.feed.process_noun, self.scheduler.many_per_worker
        if where := activity.describe_all(self._workers, noun, names_items=names_items):
            add_note(error, f"At the interrupt:\n{where}")

    def _items_used(self, error: BaseException | None) -> float:
        """Return how many items serial code would have begun, in a run that is ending."""
        if self._count_used:
            return self._count_used()
        if self.scheduler.errors and not isinstance(error, GeneratorExit):
            return min(self.scheduler.errors) + 1
        return self._handed_over if self.scheduler.lazy else math.inf

    def _hand_over(self, start: int, block: list[Any]) -> Iterable[Any]:
        return self._advancing_seeds(start, block) if self.seeds.draws else block

    def _advancing_seeds(self, start: int, block: list[Any]) -> Iterator[Any]:
        for count, result in enumerate(block, start + 1):
            self._handed_over = count
            self.seeds.advance(count)  # The reader may never end the run.
            yield result

    def _send_end_and_wait(self, deadline: float) -> None:
        workers = self._workers
        while time.monotonic() < deadline:
            workers.send_end()
            if not any(h.activity in (Phase.LOADING, Phase.ENDING) for h in workers.handles):
                return
            self._poll(POLL_SECONDS)

    def _abandon(self) -> None:
        if self._is_open:
            self._release(failed=True)

    def _release(self, *, failed: bool) -> None:
        with interrupts.deferred(), self._cleanup:
            self._is_open, self._wakeup = False, None
            self._lease.backend.unwatch(self.run)
            MONITOR.unwatch(self.run)
            self._workers.release(failed=failed)
            if not self.run.background:
                LAST_RUN.run = self.run.for_report(
                    self.title, can_profile=self._task.can_profile, was_stopped=failed
                )
            self.reporter.finish(self.run, failed=failed)

    def _poll(self, timeout: float) -> list[Reply | WorkerLost]:
        self.reporter.tick(self.run)  # This is the best time, since each worker has just got work.
        # A cluster cannot wait on a pipe, so there a late item is found when the wait ends.
        wakeup = None if self._lease.backend.remote else self._wakeup or self.scheduler.feed.wakeup
        return self._workers.poll(timeout, self._check_alarm, wakeup)

    def _check_alarm(self) -> None:
        MONITOR.watchdog.count([self.run])

    def step(self, timeout: float) -> None:
        """Wait for the workers for at most ``timeout`` seconds, and tell the scheduler the news."""
        events = self._poll(timeout)
        for event in events:
            if isinstance(event, Reply) and event.chunk:
                self.seeds.note(event.message.body.draws)
            if isinstance(event, WorkerLost) and event.chunk is None:
                worker = event.handle.worker
                if not (self._lease.replaceable and self.scheduler.can_replace(worker)):
                    raise event.error
                if event.unstarted:
                    self.scheduler.take_back(event.unstarted)
                self._workers.try_again(event)
        self.scheduler.handle([event for event in events if event.chunk])

    def blocks(self) -> Iterator[tuple[int, list[Any]]]:
        scheduler = self.scheduler
        while True:
            scheduler.dispatch()
            if block := scheduler.next_block():
                self._handed_over = max(self._handed_over, block[0] + len(block[1]))
                yield block
                del block
                if scheduler.lazy:
                    self.step(0)
            elif scheduler.is_over():
                return
            else:
                self.step(scheduler.poll_seconds)

    def cancel_chunks(self, wait_for: Collection[int], seconds: float) -> None:
        """Stop the chunks that are running, and wait a while for the workers with these keys."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for handle in (busy := self._workers.having(Phase.BUSY)):
                handle.status.cancelled = 1
            if not any(handle.worker.key in wait_for for handle in busy):
                return
            self.step(POLL_SECONDS)

    def ask(self, questions: dict[int, Any]) -> dict[int, Any]:
        """Put questions to idle workers by their keys, and return the answers that come.

        The task's `TaskHooks.answer` answers them. No chunk's results are taken after this.
        """
        for handle in self._workers.having(Phase.IDLE):
            if handle.worker.key in questions:
                self._workers.send_question(handle, questions[handle.worker.key])
        answers = {}
        while self._workers.having(Phase.ANSWERING):
            for event in self._poll(POLL_SECONDS):
                if isinstance(event, Reply) and not event.chunk and event.message.payloads:
                    with contextlib.suppress(Exception):  # Then this worker has no answer.
                        answer = self.sender.unpack(event.message.payloads[0])
                        answers[event.handle.worker.key] = answer
        return answers

    def start_thread(self, work: ThreadWork, name: str, *, wakeable: bool = False) -> None:
        """Open the run in this thread, so that errors reach the caller, and go on in a new one."""
        thread = RunThread(functools.partial(self._serve, work), name)
        try:
            self.__enter__()
            with interrupts.deferred():
                self._wakeup = _new_wakeup_pipe() if wakeable else None
                thread.start()
                work.on_start(self, thread)
        finally:
            try:
                if thread.ident is None:
                    self._abandon()
            finally:  # A second interrupt can cut the first try off.
                if thread.ident is None:
                    self._abandon()

    def wake(self) -> None:
        """From any thread, make a `step` of a ``wakeable`` run return at once."""
        if wakeup := self._wakeup:
            wakeup.wake()

    def _serve(self, work: ThreadWork) -> None:
        failure: BaseException | None = None
        try:
            work.serve(self)
        except BaseException as error:
            failure = error
        try:
            with contextlib.suppress(Exception):  # The work is over, and nobody could catch it.
                self._close(failure)
        finally:
            work.on_end(self, failure)
            del failure  # Its traceback holds this frame, and that cycle would hold the data.


def _new_wakeup_pipe() -> system.WakeupPipe:
    try:
        return system.WakeupPipe()
    except OSError as error:
        problem = f"The workers could not be set up: {error.strerror}."
        raise NbparError(f"{problem}\n  {descriptors.describe_open()}") from None
