"""This module carries on one run's conversation with its workers.

Only the driver's thread touches the workers' channels, and no lock is shared with a worker. An
interrupt can therefore land anywhere: the workers that had not finished cleanly are killed, and
nothing is left to repair.
"""

import contextlib
import time
from collections.abc import Callable, Sequence
from typing import Any

from nbpar import system
from nbpar.errors import MemoryLimitError, NbparError, TransferError
from nbpar.runtime.common import interrupts
from nbpar.runtime.common.options import Options
from nbpar.runtime.common.protocol import (
    Begin,
    ChunkHeader,
    ChunkOutcome,
    FinalReport,
    Kind,
    Message,
)
from nbpar.runtime.gpus.worker_count import GpuItemLimit
from nbpar.runtime.pool.worker import Worker
from nbpar.runtime.report.timeline import Timeline
from nbpar.runtime.sync.supplier import Supplier
from nbpar.system import descriptors
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender
from . import failures, recording
from .chunk import Chunk
from .chunk_sizer import ChunkCost
from .console import Console
from .crashes import CrashTracker
from .events import Reply, WorkerLost
from .feed import Feed
from .lease import Lease
from .output import OutputRelay
from .poller import Poller
from .shortage import Shortage
from .worker_handle import Phase, WorkerHandle

#: The seconds that a worker may take in each of these phases. The others have the run's time-out.
_TIME_LIMITS = {Phase.STARTING: 300.0, Phase.ENDING: 30.0, Phase.IDLE: None}


class WorkerGroup:
    """This holds one run's workers. It sends what it is told to, and reports what comes back."""

    def __init__(
        self, size: int, lease: Lease, options: Options, sender: Sender, feed: Feed, out: Console
    ) -> None:
        self.lease, self.sender = lease, sender
        self.shortage = Shortage(size)
        self.options, self.console, self._feed = options, out, feed
        self._output, self._crashes = OutputRelay(out), CrashTracker(size, out)
        #: By rank, the handle of the latest worker.
        self.handles: list[WorkerHandle] = []
        self.reports: list[FinalReport] = []
        self.timeline = Timeline()
        #: The seconds that the workers have spent on chunks, and when the first was sent.
        self.busy_seconds = 0.0
        self.first_sent: float | None = None
        #: The error of the guard that has stopped the run. The next `poll` raises it.
        self.guard_error: NbparError | None = None
        #: Whether the run is over, so that the workers only have to confirm its end.
        self.ending = False
        #: The workers that must be returned or killed, whatever happens.
        self._leased: list[Worker] = []
        self._poller = Poller(lease.backend)
        self._begins: Sequence[Begin] = ()
        #: Whether a warm worker gets its `Begin` only with its first chunk.
        self.begins_with_chunks = False
        self._supplier: Supplier | None = None
        self.gpu_limit = GpuItemLimit(applies=options.workers is None and not lease.backend.remote)

    @property
    def size(self) -> int:
        return self.shortage.size

    @property
    def notebook_seeds(self) -> dict[str, int]:
        return self._begins[0].notebook_seeds if self._begins else {}

    def having(self, *phases: Phase) -> list[WorkerHandle]:
        return [handle for handle in self.handles if handle.phase in phases]

    def current_item(self, handle: WorkerHandle) -> str:
        """Return the name of the item that a worker is on, or "". Any thread may call this."""
        if (chunk := handle.chunk) is None:
            return ""
        return self._feed.name_call(chunk, handle.current_index(chunk))

    def stop(self, error: NbparError) -> None:
        """Have the run fail with a guard's error. Any thread may call this."""
        self.guard_error = error

    def acquire(self) -> None:
        self.lease.acquire(self.size, self.options, self._leased)
        title, noun = self.lease.title, self._feed.process_noun
        self.handles = [WorkerHandle(at, w, title, noun) for at, w in enumerate(self._leased)]
        for handle in self.handles:
            handle.asked_at = self.timeline.began

    def shrink_to(self, count: int) -> None:
        """Before the run begins, give back all but the first ``count`` workers."""
        with interrupts.deferred():
            self.lease.backend.give_back(self._leased[count:])
            del self._leased[count:], self.handles[count:]
            self.shortage.start_with(len(self.handles))

    def begin(self, begins: Sequence[Begin], supplier: Supplier, *, may_wait: bool) -> None:
        """Have each rank begin the run: now if its worker is warm, or else when it is up.

        With ``may_wait``, warm workers begin only with their first chunk, which saves a round trip.
        """
        self._begins, self._supplier = begins, supplier
        self.begins_with_chunks = may_wait and all(h.worker.greeted for h in self.handles)
        for handle in self.handles:
            if self.begins_with_chunks:
                self.timeline.note_up(handle.rank, handle.asked_at, was_warm=True)
                handle.enter(Phase.IDLE)
            else:
                self._begin(handle)

    def _begin(self, handle: WorkerHandle, *, was_warm: bool = True) -> None:
        if handle.worker.greeted:
            self.timeline.note_up(handle.rank, handle.asked_at, was_warm=was_warm)
            handle.asked_at = time.perf_counter()
        if handle.worker.greeted and not self.ending:
            handle.definitions_sent = 1
            message = Message(Kind.BEGIN, self._begins[handle.rank], self.sender.definitions[:1])
            self._send(handle, Phase.LOADING, message)

    def send_chunk(
        self,
        handle: WorkerHandle,
        chunk: Chunk,
        time_limit: float,
        *,
        keep_going: bool = False,
        last: bool = False,
    ) -> ChunkCost:
        """Give an idle worker a chunk, and return what that took. May raise `TransferError`.

        If it is likely to be the worker's ``last``, the worker may end its part in the run after it.
        """
        began, known = time.perf_counter(), len(self.sender.definitions)
        payloads = self._feed.pack(chunk, self.sender)
        handle.asked_at, handle.packing_seconds = began, time.perf_counter() - began
        # New definitions are sent once in a run, so their time says nothing of later chunks.
        seconds = handle.packing_seconds if len(self.sender.definitions) == known else 0.0
        begin = None if handle.definitions_sent else self._begins[handle.rank]
        definitions = self._new_definitions(handle)
        self.gpu_limit.note(handle.rank, payloads, self.sender.definitions)
        snapshots = [index - chunk.start for index in chunk.snapshots]
        how = keep_going, time_limit, self._feed.batch_size, chunk.tries
        may_end, count = last and self.begins_with_chunks, len(definitions) - bool(begin)
        header = ChunkHeader(chunk.start, count, snapshots, *how, begin, may_end)
        handle.chunk, handle.sent_at, handle.keep_alive = chunk, time.monotonic(), payloads[0].keep
        handle.time_limit = time_limit
        handle.status.item, handle.status.is_loading = chunk.start, bool(begin)
        self.first_sent = self.first_sent or handle.sent_at
        self._send(handle, Phase.BUSY, Message(Kind.CHUNK, header, definitions + payloads))
        nbytes = sum(payload.nbytes for payload in payloads)
        self.timeline.item_bytes += nbytes
        return ChunkCost(len(chunk.items), nbytes, payloads[0].reused_bytes, seconds)

    def send_question(self, handle: WorkerHandle, question: Any) -> None:
        payload = self.sender.pack(question, "the question")
        message = Message(Kind.QUESTION, None, [*self._new_definitions(handle), payload])
        self._send(handle, Phase.ANSWERING, message)

    def send_end(self) -> None:
        for handle in self.having(Phase.IDLE):
            handle.asked_at = time.perf_counter()
            if handle.definitions_sent:
                self._send(handle, Phase.ENDING, Message(Kind.END))
            else:
                handle.enter(Phase.DONE)

    def _new_definitions(self, handle: WorkerHandle) -> list[Payload]:
        definitions = self.sender.definitions[handle.definitions_sent :]
        handle.definitions_sent += len(definitions)
        return definitions

    def _send(self, handle: WorkerHandle, phase: Phase, message: Message) -> None:
        handle.enter(phase)
        try:
            handle.worker.send(message)
        except EOFError:
            return  # The next poll finds the channel closed.

    def poll(
        self, timeout: float, on_alarm: Callable[[], None], wakeup: system.WakeupPipe | None
    ) -> list[Reply | WorkerLost]:
        """Wait for the workers for at most ``timeout`` seconds, and return what has happened."""
        since, ready = time.perf_counter(), self._poller.wait(self.handles, timeout, wakeup)
        if any(handle.status.alarm for handle in ready.channels):
            on_alarm()  # The run could otherwise end before the monitor has seen the alarm.
        if self.guard_error:
            raise self.guard_error
        for handle in ready.outputs:
            self._output.drain(handle)
        events = [self._receive(handle) for handle in ready.channels]
        if ready.waited is not None:
            for handle in self.handles:
                if not handle.has_left and handle not in ready.channels:
                    # Time is counted only here, so the pauses of an imap's reader do not count.
                    handle.count_wait(ready.waited)
                    events.append(self._check_time(handle))
        if news := self.shortage.news():
            self.console.hint(news)
        self.timeline.serving_seconds += time.perf_counter() - since
        return [event for event in events if event]

    def _receive(self, handle: WorkerHandle) -> Reply | WorkerLost | None:
        # If the reading is cut short, the channel is unusable. A worker that is BUSY gets killed.
        phase, handle.phase = handle.phase, Phase.BUSY
        try:
            message = handle.worker.receive()
        except EOFError:
            handle.phase = phase
            self._output.drain(handle)
            if self.guard_error:
                raise self.guard_error from None
            if self.shortage.was_stopped(handle):
                return self._lose(handle, MemoryLimitError(f"{handle.title} was stopped."))
            return self._lose(handle, self._crashes.died(handle, self.current_item(handle)))
        except OSError as error:
            raise TransferError(
                f"A message from {handle.title} could not be received: {error.strerror}.\n"
                f"  {descriptors.describe_open()}"
            ) from None
        self._output.drain(handle)  # What was printed before the message is shown before it.
        handle.phase, kind = phase, message.kind
        if kind in (Kind.RESULTS, Kind.ANSWER):
            chunk, handle.chunk = handle.chunk, None
            handle.enter(Phase.IDLE)
            if chunk:
                self._note_chunk(handle, chunk, message.body)
            return Reply(handle, chunk, message)
        if kind == Kind.HELLO:
            handle.worker.greeted = True
            self._begin(handle, was_warm=False)
        elif kind in (Kind.READY, Kind.REFUSED):
            handle.chunk = None
            handle.enter(Phase.IDLE)
            if kind == Kind.READY:
                self.timeline.note_loaded(handle.rank, handle.asked_at, *message.body)
            elif not self.ending:
                raise failures.exception_of(message.body, iter(message.payloads), self.sender)
        elif kind == Kind.NEED:
            assert self._supplier
            handle.phase = Phase.BUSY  # If the answer is cut short, the worker must be killed.
            with contextlib.suppress(EOFError):  # The next poll finds the channel closed.
                handle.worker.send(self._supplier.answer(message.body))
            handle.phase = phase
        elif kind == Kind.ENDED:
            self._take_report(handle, message.body)
            handle.enter(Phase.DONE)
            self.timeline.note_ended(handle.rank, handle.asked_at)
        else:
            self._output.pass_on(handle, message)
        return None

    def _note_chunk(self, handle: WorkerHandle, chunk: Chunk, outcome: ChunkOutcome) -> None:
        self.busy_seconds += outcome.seconds
        self._crashes.in_a_row = 0
        handle.chunks_done += 1
        self.timeline.note_chunk(handle.rank, handle.asked_at, handle.packing_seconds, outcome)
        if outcome.slowest:
            recording.note_slowest(self.timeline, handle, self._feed, chunk, outcome)
        if outcome.report:
            self._take_report(handle, outcome.report)
            handle.definitions_sent = 0  # If more work turns up, the worker begins anew.
            handle.enter(Phase.IDLE if handle.worker.is_clean else Phase.DONE)

    def _take_report(self, handle: WorkerHandle, report: FinalReport) -> None:
        self.reports.append(report)
        handle.worker.note_report(report)

    def _check_time(self, handle: WorkerHandle) -> WorkerLost | None:
        if not self.ending:
            self._crashes.check_start(handle)
        limit = _TIME_LIMITS.get(handle.phase, self.options.timeout)
        if limit is None or handle.clock <= limit:
            return None
        error = self._crashes.timed_out(handle, self.current_item(handle), limit)
        if handle.activity in (Phase.STARTING, Phase.LOADING) and not self.ending:
            handle.phase = Phase.BUSY  # This gets the worker killed.
            raise error
        return self._lose(handle, error)

    def _lose(self, handle: WorkerHandle, error: NbparError) -> WorkerLost:
        is_loading, stage = handle.activity is Phase.LOADING, handle.status.stage
        chunk, unstarted = (None, handle.chunk) if is_loading else (handle.chunk, None)
        index = handle.current_index(chunk) if chunk else 0
        excused = self.shortage.excuses(handle, error)
        event = WorkerLost(handle, chunk, error, stage, index, excused, unstarted)
        was_shut_down = handle.worker not in self.lease.backend.leased
        self.dismiss(handle)
        if was_shut_down and not self.ending:
            raise NbparError("The run was stopped by nbpar.shutdown().")
        if chunk:
            self._crashes.before_work.pop(handle.rank, None)
        return event

    def dismiss(self, handle: WorkerHandle) -> None:
        """Kill a worker. Its handle stays, as GONE, until it is replaced."""
        self._output.drain(handle)
        recording.note_unfinished(self.timeline, handle, self._feed)
        with interrupts.deferred():
            self._leased.remove(handle.worker)
            handle.chunk, handle.phase = None, Phase.GONE
            self._poller.reset()
            self.lease.backend.kill([handle.worker])
        self._output.finish(handle)

    def replace(self, gone: Sequence[WorkerHandle]) -> None:
        for handle in gone:
            if handle.phase is Phase.DONE:  # It has ended its part, and is unfit to begin anew.
                self.dismiss(handle)
        had = len(self._leased)
        if (count := min(len(gone), self.size - had)) <= 0:
            return
        self.lease.backend.lease(count, self.options, self._leased)
        # A cluster that has lost a host may have room for only some.
        for old, worker in zip(gone, self._leased[had:], strict=False):
            self.handles[old.rank] = WorkerHandle(old.rank, worker, noun=self._feed.process_noun)
            self._poller.reset()
            self._begin(self.handles[old.rank])

    def try_again(self, lost: WorkerLost) -> None:
        """Replace a worker that died before it had work, unless that keeps happening."""
        if not lost.excused:
            self._crashes.note_death_before_work(lost.handle.rank, lost.error)
        self.replace([lost.handle])

    def release(self, *, failed: bool) -> None:
        """Keep warm the workers that finished cleanly or never began, and kill the rest."""
        self.busy_seconds += sum(time.monotonic() - h.sent_at for h in self.handles if h.chunk)
        clean = [handle.worker for handle in self.handles if handle.is_outside_run]
        workers, self._leased, self._supplier = self._leased, [], None
        try:
            for handle in self.handles:
                if not handle.has_left:
                    self._output.drain(handle)
        finally:  # Writing fails if the kernel's own output is a closed pipe.
            warm = self.lease.keep_warm(clean, self.sender, failed=failed)
            self.lease.backend.kill([w for w in workers if w not in warm], orphans=True)
        for handle in self.handles:
            if handle.phase is not Phase.DONE:
                recording.note_unfinished(self.timeline, handle, self._feed)
            self._output.finish(handle)
