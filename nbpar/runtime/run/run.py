"""One run's conversation with its workers, carried on in the caller's thread.

No other thread touches a run's channels. An interrupt can therefore land anywhere: the workers
that were not cleanly finished are killed, and nothing is left to be consistent with.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nbpar import system
from nbpar.errors import ForkBombError, NbparError, TransferError, warn
from nbpar.runtime.common import interrupts, shard_check
from nbpar.runtime.common.hooks import hooks_of
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import CHUNK_BUDGET, Begin, Kind, Message, Order, Report
from nbpar.runtime.common.status_page import ALARM, ITEM, STAGE
from nbpar.runtime.common.tasks import Task
from nbpar.runtime.monitor import guards
from nbpar.runtime.monitor.monitor import MONITOR
from nbpar.runtime.pool.local import POOL, Worker
from nbpar.runtime.sync import process_state
from nbpar.system import descriptors
from nbpar.transfer.sender import Sender

from . import advice, failures, reporter
from .chunking import Chunk
from .crashes import CrashTracker
from .output import OutputRelay
from .worker_handle import State, WorkerHandle

TICK = 0.05
#: Seconds that starting a worker may take.
_START_TIME = 300.0
#: After a failure, how long idle workers get to finish cleanly and stay warm.
_PARTING = 0.5
#: How long a worker may take to drop a run's objects.
_END_TIME = 30.0


class ChunkEvent(NamedTuple):
    """A chunk is over: ``message`` has its results, or ``error`` says how its worker was lost."""

    seat: WorkerHandle
    chunk: Chunk
    message: Message | None = None
    error: NbparError | None = None
    stage: int = 0
    item: int = 0


class OwnProcess(NamedTuple):
    """A run of one new worker, which stands for a process and so is never reused or replaced."""

    title: str
    sender: Sender


class Run:
    def __init__(
        self,
        task: Task,
        size: int,
        options: Options,
        *,
        ranked: bool,
        name: Callable[[int, Any], str],
        background: bool = False,
        own: OwnProcess | None = None,
    ) -> None:
        self.pool = options.site or POOL
        size = options.site.fit(size, ranked=ranked) if options.site else size
        self.task, self.size, self.options = task, size, options
        self.ranked, self.name = ranked, name
        options.require_room(1 if own else options.worker_count)
        self.sender = (
            own.sender if own else Sender(task.namespace, POOL.segment_cache, options.max_memory)
        )
        self.sender.remote = bool(options.site)
        self.reporter = reporter.choose(quiet=options.quiet, background=background)
        self.background, self._own = background, own
        #: Ends a `pump` early.
        self.wakeup: system.WakeupPipe | None = None
        self.seats: list[WorkerHandle] = []
        self.done = 0
        self.total: int | None = size if ranked else None
        #: Seconds that the workers have spent on finished chunks.
        self.busy = 0.0
        #: The bytes of the results that the caller is holding for the end of the run.
        self.held = 0
        self.peak_memory = 0
        #: It only grows, so it is never less than what a busy worker was told.
        self.chunk_budget = CHUNK_BUDGET
        #: Set by the monitor's thread, which has then killed the workers.
        self.verdict: NbparError | None = None
        self._deaths = CrashTracker(size, self.reporter)
        self._threads = options.thread_count
        self._began = time.monotonic()
        self._first_sent: float | None = None
        self._relay = OutputRelay(self.reporter)
        self._workers: list[Worker] = []
        self._context = b""
        self._reports: list[Report] = []
        self._ending = False

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    @property
    def rate(self) -> float | None:
        """Items a second."""
        if self.ranked or not self.done or self._first_sent is None:
            return None
        return self.done / max(1e-6, time.monotonic() - self._first_sent)

    @property
    def seconds_left(self) -> float | None:
        rate = self.rate
        return max(0, self.total - self.done) / rate if rate and self.total else None

    def unfinished_lines(self) -> list[str]:
        partial = ((seat, lines.unfinished) for seat in self.seats for _, _, lines in seat.streams)
        return [seat.label + text[-200:] for seat, text in partial if text.strip()]

    def having(self, *states: State) -> list[WorkerHandle]:
        return [seat for seat in self.seats if seat.state in states]

    def __enter__(self) -> None:
        try:
            # Workers start while the data is being packed.
            team = self.options.team
            self._workers += team.take() if team else ()
            if not self._workers:
                self.pool.lease(self.size, self.options, self._workers, fresh=bool(self._own))
            title = self._own.title if self._own else None
            self.seats = [
                WorkerHandle(rank, worker, title) for rank, worker in enumerate(self._workers)
            ]
            self._budget = POOL.budget_for(self.options)
            MONITOR.watch(self)
            if team:
                team.prepare(self.sender)
                self.task.returned |= team.names
            if not self.sender.definitions:
                self.task.define(self.sender)
            if team:
                team.define(self.sender, self._workers)
            sent = self.sender.sent()
            guards.require_room_for_copies(sent, self._workers, self.options)
            self._context = process_state.capture(POOL.modules.locations)
            POOL.modules.warn_of_edits(self.sender.modules.users)
            for seat in self.seats:
                if seat.worker.greeted:
                    self._begin(seat)
            for hint in filter(None, map(advice.on_copy, sent if self.size > 1 else ())):
                self.reporter.hint(hint)
        except BaseException as error:
            self.__exit__(None, error, None)
            raise

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Give back the workers that finish cleanly, and kill the rest."""
        try:
            self._ending = True
            if error is None:
                self._end(None)
            elif not isinstance(error, (KeyboardInterrupt, ForkBombError)) and not self.verdict:
                self._end(time.monotonic() + _PARTING)
        finally:
            with interrupts.deferred():
                self._release(failed=error is not None and not isinstance(error, GeneratorExit))
        if error is None:
            shard_check.check([report.shards for report in self._reports])
            if any(report.items_changed for report in self._reports):
                warn(advice.LOST_ITEMS)
            advice.on_reports(self.task, self._reports, self.reporter, ranked=self.ranked)

    def abandon(self) -> None:
        """Kill what the run still holds. An interrupt can cut `__exit__` off before its first line,
        so whoever enters a run in the main thread also calls this on the way out of one."""
        with interrupts.deferred():
            if self._workers:
                self._release(failed=True)

    def _end(self, deadline: float | None) -> None:
        waiting = (State.LOADING, State.IDLE, State.ENDING)
        while self.having(*waiting) and (deadline is None or time.monotonic() < deadline):
            for seat in self.having(State.IDLE):
                self._send(seat, State.ENDING, Message(Kind.END))
            self.pump(TICK)

    def _release(self, *, failed: bool) -> None:
        MONITOR.unwatch(self)
        self.busy += sum(time.monotonic() - seat.sent_at for seat in self.seats if seat.chunk)
        for seat in self.having(*set(State) - {State.GONE}):
            self._relay.drain(seat)
        clean = [seat.worker for seat in self.having(State.DONE, State.STARTING)]
        workers, self._workers = self._workers, []
        if self.options.team and self.options.team.holds(clean, self.sender, failed=failed):
            workers, clean = [worker for worker in workers if failed or worker not in clean], []
        clean = [] if self._own else clean
        self.pool.give_back(clean)
        self.pool.kill([worker for worker in workers if worker not in clean], strays=True)
        for seat in self.seats:
            self._relay.finish(seat)
        self.reporter.finish(self, failed=failed)

    def send(self, seat: WorkerHandle, chunk: Chunk, *, keep_going: bool) -> int:
        """Give an idle seat a chunk. Returns its size in bytes; may raise `TransferError`."""
        payloads = chunk.pack(self.sender)
        definitions = self.sender.definitions[seat.defined :]
        seat.defined += len(definitions)
        places = [index - chunk.start for index in chunk.snapshots]
        order = Order(chunk.start, len(definitions), places, keep_going, self.chunk_budget)
        seat.chunk, seat.sent_at, seat.keep = chunk, time.monotonic(), payloads[0].keep
        seat.worker.status.fields[ITEM] = chunk.start
        self._first_sent = self._first_sent or seat.sent_at
        self._send(seat, State.BUSY, Message(Kind.CHUNK, order, definitions + payloads))
        return sum(payload.nbytes for payload in payloads)

    def pump(self, timeout: float) -> list[ChunkEvent]:
        """Wait for the workers for at most ``timeout`` seconds, and handle what they say."""
        self.reporter.tick(self)  # Now, and not after: each worker has just been given work.
        began = time.monotonic()
        live = [seat for seat in self.seats if seat.state not in (State.DONE, State.GONE)]
        sources: dict[system.Channel | system.Output, WorkerHandle] = {}
        for seat in live:
            child = seat.worker.child
            sources[child.channel] = sources[child.stdout] = sources[child.stderr] = seat
        ready = set(
            self.pool.wait([*sources, *([self.wakeup.output] if self.wakeup else [])], timeout)
        )
        if self.wakeup and self.wakeup.output in ready:
            self.wakeup.output.read()
        if self.verdict:
            raise self.verdict
        events: list[ChunkEvent | None] = []
        for seat in live:
            child = seat.worker.child
            if child.stdout in ready or child.stderr in ready:
                self._relay.drain(seat)
            if child.channel in ready:
                events.append(self._hear(seat))
            else:
                # Counted here alone: the pauses of an imap's consumer are not the worker's time.
                seat.observe(time.monotonic() - began)
                events.append(self._check_clock(seat))
        return [event for event in events if event]

    def _begin(self, seat: WorkerHandle) -> None:
        begin = Begin(
            self._context,
            seat.rank,
            self.size,
            self.ranked,
            self._threads,
            self.options.seed,
            self._budget,
            os.getpid(),
            hooks_of(self.task.function).isolated,
        )
        seat.defined = 1
        self._send(seat, State.LOADING, Message(Kind.BEGIN, begin, self.sender.definitions[:1]))

    def _send(self, seat: WorkerHandle, state: State, message: Message) -> None:
        seat.enter(state)
        try:
            seat.worker.send(message)
        except EOFError:
            return  # The next pump finds the channel closed.

    def _hear(self, seat: WorkerHandle) -> ChunkEvent | None:
        state = seat.state
        seat.state = State.BUSY  # If this is cut short, the channel is unusable: kill the worker.
        try:
            message = seat.worker.receive()
        except EOFError:
            seat.state = state
            self._relay.drain(seat)
            if self.verdict:
                raise self.verdict from None
            return self._lose(seat, self._deaths.explain(seat, self.subject(seat)))
        except OSError as error:
            raise TransferError(
                f"A message from worker {seat.rank} could not be received: {error.strerror}.\n"
                f"  {descriptors.census()}"
            ) from None
        self._relay.drain(seat)  # What was printed before the message comes before it.
        seat.state = state
        kind = message.kind
        if kind == Kind.RESULTS:
            if seat.worker.status.fields[ALARM]:
                MONITOR.check_now(self)
                if self.verdict:
                    raise self.verdict
            chunk, seat.chunk = seat.chunk, None
            assert chunk
            seat.enter(State.IDLE)
            self.busy += message.body.seconds
            self._deaths.in_a_row = 0
            seat.chunks_done += 1
            return ChunkEvent(seat, chunk, message)
        if kind == Kind.HELLO:
            seat.worker.greeted = True
            if not self._ending:
                self._begin(seat)
        elif kind in (Kind.READY, Kind.REFUSED):
            seat.enter(State.IDLE)
            if kind == Kind.REFUSED and not self._ending:
                raise failures.rebuild(message.body, iter(message.payloads), self.sender)
        elif kind == Kind.ENDED:
            self._reports.append(report := message.body)
            seat.worker.stamps = {**(report.stamps or {}), **seat.worker.stamps}
            seat.enter(State.DONE)
        else:
            self._relay.pass_on(seat, message)
        return None

    def _check_clock(self, seat: WorkerHandle) -> ChunkEvent | None:
        limits = {State.STARTING: _START_TIME, State.ENDING: _END_TIME, State.IDLE: None}
        limit = limits.get(seat.state, self.options.timeout)
        if limit is None or seat.clock <= limit:
            return None
        error = failures.timed_out(seat, self.subject(seat), limit, self.reporter)
        if seat.state in (State.STARTING, State.LOADING) and not self._ending:
            seat.state = State.BUSY  # to be killed
            raise error
        return self._lose(seat, error)

    def subject(self, seat: WorkerHandle) -> str:
        """What a seat is working on. The monitor's thread asks too."""
        if (chunk := seat.chunk) is None or chunk.start < 0:  # a question about a finished loop
            return ""
        index = seat.item(chunk)
        return self.name(index, chunk.items[index - chunk.start])

    def _lose(self, seat: WorkerHandle, error: NbparError) -> ChunkEvent | None:
        """Take a dead or overdue worker out of its seat."""
        event = None
        if seat.chunk:
            event = ChunkEvent(
                seat,
                seat.chunk,
                None,
                error,
                seat.worker.status.fields[STAGE],
                seat.item(seat.chunk),
            )
        stopped = seat.worker not in self.pool.leased
        self.dismiss(seat)
        if self._ending:
            return None
        if stopped:
            raise NbparError("The run was stopped by nbpar.shutdown().")
        resumed = self.options.team and self.options.team.resumed
        if event is None and (self._own or resumed or (self.ranked and seat.worker.lost)):
            raise error
        if event is None:
            self._deaths.note_early(seat.rank, error)
            self.refill([seat])
        else:
            self._deaths.early.pop(seat.rank, None)
        return event

    def dismiss(self, seat: WorkerHandle) -> None:
        """End a seat's worker, and leave the seat empty."""
        self._relay.drain(seat)
        with interrupts.deferred():
            self._workers.remove(seat.worker)
            seat.chunk, seat.state = None, State.GONE
            self.pool.kill([seat.worker])
        self._relay.finish(seat)

    def refill(self, seats: Sequence[WorkerHandle]) -> None:
        """Put new workers in seats that have lost theirs."""
        had = len(self._workers)
        self.pool.lease(len(seats), self.options, self._workers)
        # A cluster that has lost a host may have room for only some.
        for old, worker in zip(seats, self._workers[had:], strict=False):
            seat = self.seats[old.rank] = WorkerHandle(old.rank, worker)
            if worker.greeted:
                self._begin(seat)
