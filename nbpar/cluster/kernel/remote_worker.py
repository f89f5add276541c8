"""A remote worker lets a run talk to a worker on a host as it does to a local one."""

import pickle
import time
from typing import Any, cast

from nbpar.cluster import host_environment, host_protocol
from nbpar.cluster.link import LinkSegment
from nbpar.errors import TransferError
from nbpar.runtime.common.protocol import Kind, Message
from nbpar.runtime.pool.worker import Worker
from .host_connection import HostConnection

#: A round trip that took more seconds than this was spent on the data.
_LONGEST_TRIP = 0.05


class RemoteWorker(Worker):
    """This is the kernel's record of a worker on a host."""

    def __init__(self, host: HostConnection, token: int) -> None:
        self.connection, self.token = host, token
        self.process = process = host.add_process(token)
        super().__init__(cast(Any, process), cast(Any, process), 0, process.status, host=host)
        self._sent_at = 0.0

    @property
    def lost(self) -> bool:
        """Whether it went down with its host. A crash before that is still its item's fault."""
        return self.connection.lost and self.process.exit_code() is None

    def send(self, message: Message) -> None:
        if message.kind == Kind.BEGIN:
            state = host_environment.export_state(message.body.process_state)
            rank = message.body.rank._replace(host=self.connection.number)
            message = message._replace(body=message.body._replace(process_state=state, rank=rank))
        wire, handles, sizes = host_protocol.flatten(message)
        if len(handles) != len(sizes):
            raise TransferError(
                "The data holds a pipe, a socket or shared memory, which cannot cross hosts.\n"
                "  Send plain data, or run on this machine."
            )
        segments = list(map(LinkSegment, handles, sizes))
        if message.kind == Kind.BEGIN and isinstance(stream := message.payloads[0].stream, tuple):
            at, start, _ = stream
            segments[at] = self.connection.with_last_pickle(segments[at]._replace(start=start))
        self.process.send_status()
        self._sent_at = time.monotonic()
        data = pickle.dumps(("message", self.token, wire), 5)
        self.connection.link.send(data, segments, lambda: not self.process.released)

    def receive(self) -> Message:
        arrived = self.process.channel.waiting.popleft()
        if isinstance(arrived, Exception):
            raise arrived
        data, handles, when = arrived
        self.process.mark_read(len(data))
        message = Message.from_wire(pickle.loads(data), handles)
        if message.kind != Kind.RESULTS:
            return message
        # Count the round trip as chunk overhead, so that the scheduler makes chunks much longer.
        outcome, host = message.body, self.connection
        host.round_trip = min(host.round_trip, max(0, when - self._sent_at - outcome.seconds))
        trip = min(host.round_trip, _LONGEST_TRIP)
        seconds, overhead = outcome.seconds + trip, outcome.chunk_overhead + trip
        return message._replace(body=outcome._replace(seconds=seconds, chunk_overhead=overhead))
