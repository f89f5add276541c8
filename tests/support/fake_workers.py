"""This module has workers that are not processes, so that a test can drive a scheduler by hand."""

import pickle
from types import SimpleNamespace

from nbpar.errors import WorkerDied
from nbpar.runtime.common.protocol import ChunkOutcome, Failure, Kind, Message
from nbpar.runtime.common.status_page import Stage, StatusPage
from nbpar.runtime.gpus.worker_count import GpuItemLimit
from nbpar.runtime.pool.worker import Host, Worker
from nbpar.runtime.report.timeline import Timeline
from nbpar.runtime.run.chunk_sizer import ChunkCost
from nbpar.runtime.run.events import Reply, WorkerLost
from nbpar.runtime.run.worker_handle import Phase, WorkerHandle
from nbpar.transfer.payload import Payload
from nbpar.transfer.sender import Sender


def payload_of(value):
    data = pickle.dumps(value)
    return Payload(data, nbytes=len(data))


class FakeWorkers:
    """This stands in for a `WorkerGroup`. The test says when each worker finishes or dies."""

    def __init__(self, scheduler, size, function=lambda item: item * 10):
        self.scheduler, self.size, self.function = scheduler, size, function
        self.sender = Sender({}, None)
        self.timeline = Timeline()
        self.gpu_limit = GpuItemLimit(applies=False)
        self.handles = [self._new_handle(rank) for rank in range(size)]
        #: The indices in each chunk that was sent, and the index of each call that was made.
        self.sent, self.called = [], []
        self._keep_going = False
        scheduler.start(self)

    def _new_handle(self, rank):
        status = StatusPage.over(memoryview(bytearray(4096)))
        status.copied_at = 1.0  # The clock moves only when a test moves it.
        handle = WorkerHandle(rank, Worker(SimpleNamespace(pid=rank), None, 0, status))
        handle.enter(Phase.IDLE)
        return handle

    def having(self, *phases):
        return [handle for handle in self.handles if handle.phase in phases]

    def send_chunk(self, handle, chunk, time_limit, *, keep_going=False, last=False):
        handle.chunk, handle.time_limit, self._keep_going = chunk, time_limit, keep_going
        handle.status.item = chunk.start
        handle.enter(Phase.BUSY)
        self.sent.append(range(chunk.start, chunk.end))
        return ChunkCost(len(chunk.items), 8 * len(chunk.items), 0, 0.0)

    def replace(self, gone):
        for handle in gone:
            self.handles[handle.rank] = self._new_handle(handle.rank)

    def finish(self, rank, seconds_each=0.001, most=None, overhead=0.0):
        """Have a worker run at most ``most`` items of its chunk, and send the results."""
        handle = self.handles[rank]
        chunk, results, errors = handle.chunk, [], {}
        for index, item in enumerate(chunk.items[:most], chunk.start):
            self.called.append(index)
            try:
                results.append(self.function(item))
            except Exception as error:
                results.append(None)
                errors[index] = error
                if not self._keep_going:
                    break
        failures = [Failure(index, Stage.RUNNING, "", "", [], True) for index in errors]
        seconds = overhead + seconds_each * len(results)
        outcome = ChunkOutcome(len(results), seconds, failures, overhead)
        message = Message(Kind.RESULTS, outcome, [*map(payload_of, [results, *errors.values()])])
        handle.chunk = None
        handle.enter(Phase.IDLE)
        self.scheduler.handle([Reply(handle, chunk, message)])

    def die(self, rank, index, stage=Stage.RUNNING, with_host=False):
        handle = self.handles[rank]
        if with_host:
            handle.worker.host = Host("a host", 1)
            handle.worker.host.lost = True
        chunk, handle.chunk, handle.phase = handle.chunk, None, Phase.GONE
        self.scheduler.handle([WorkerLost(handle, chunk, WorkerDied(str(index)), stage, index)])

    def run(self, act=None):
        """Do the driver's part, and return the results. ``act(rank)`` ends one busy worker's chunk."""
        results = []
        for _ in range(100_000):
            self.scheduler.dispatch()
            if block := self.scheduler.next_block():
                results += block[1]
            elif self.scheduler.is_over():
                return results
            elif busy := self.having(Phase.BUSY):
                (act or self.finish)(min(busy, key=lambda handle: handle.chunk.start).rank)
        raise AssertionError("The scheduler never came to an end.")
