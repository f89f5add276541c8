"""These pipes carry standalone messages, and so can carry a cell's objects and shared segments.

Many programs fill a pipe or a queue before anything reads it, so these must hold as many messages
as the standard ones do. On POSIX, two things stand in the way:

- Only a socket can carry descriptors. But it holds under 300 messages on Linux, however small they
  are, and 8 KiB on macOS, where a real pipe holds thousands of messages. So a one-way pipe is a real
  one, with a socket beside it, and every socket is widened.
- A standalone message holds the definitions that it needs, and is much longer than a standard
  pickle. So on Linux its bytes wait in a mailbox, and the pipe carries only their position.
"""

import io
import pickle
import struct
from multiprocessing import connection, reduction
from typing import Any

from nbpar import system
from nbpar.errors import TransferError
from nbpar.runtime.common import background
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.state import STATE
from nbpar.system import mailbox
from nbpar.transfer.standalone import StandaloneMessage

_Standard: Any = getattr(connection, "PipeConnection", None) or connection.Connection
#: A message starts with its size. For one that is in the mailbox, the size is negated, and the
#: position follows. The standard class uses -1 to say that a longer size follows.
_SIZE, _LONG = struct.Struct("!i"), struct.Struct("!Q")
#: A longer message is mostly data, which would fill a standard pipe too.
_LONGEST_IN_MAILBOX = 256 << 10


def pack(obj: object) -> StandaloneMessage:
    background.follow_cell()
    message = StandaloneMessage.write(obj, SEGMENT_CACHE)
    if not system.PIPES_CARRY_HANDLES and (message := message.flattened()).handles:
        raise TransferError(
            "On this system a lock, queue, pipe or shared value cannot go through a queue or pipe.\n"
            "  Pass it when the process starts, as in Process(target=work, args=(lock,))."
        )
    return message


class Connection(_Standard):  # type: ignore[misc]
    """This is one end of a pipe. A message's bytes go first, and its handles follow them."""

    _mailbox: system.Handle | None = None
    #: If the pipe cannot carry handles itself, this socket does.
    _socket: system.Handle | None = None

    def close(self) -> None:
        self._mailbox = self._socket = None
        super().close()

    def _carrier(self) -> int:
        return self._socket.value if self._socket else int(self.fileno())

    def send(self, obj: object) -> None:
        self._check_closed()
        self._check_writable()
        self.send_message(pack(obj))

    def recv(self) -> Any:
        return self.receive_message().open(STATE.run.globals)

    def send_message(self, message: StandaloneMessage) -> None:
        body, position = message.body, None
        if self._mailbox and body[:1] != pickle.PROTO and len(body) <= _LONGEST_IN_MAILBOX:
            position = mailbox.deposit(self._mailbox, body)
        if position is None:
            self.send_bytes(body)
        else:
            self._send(_SIZE.pack(-len(body)) + _LONG.pack(position))
        if message.handles:
            system.attach_handles(self._carrier(), message.handles)

    def _recv_bytes(self, maxsize: int | None = None) -> Any:
        if self._mailbox is None:
            return super()._recv_bytes(maxsize)
        [size] = _SIZE.unpack(self._recv(_SIZE.size).getvalue())
        [more] = _LONG.unpack(self._recv(_LONG.size).getvalue()) if size < 0 else [size]
        if maxsize is not None and (-size if size < -1 else more) > maxsize:
            return None
        if size < -1:
            buffer = io.BytesIO(mailbox.take(self._mailbox, more, -size))
            buffer.seek(0, io.SEEK_END)  # `recv_bytes_into` takes the position for the size.
            return buffer
        return self._recv(more)

    def receive_message(self) -> StandaloneMessage:
        if background.CELL.viewers:
            self.poll(None)  # This keeps the dashboard up to date during the wait.
        body = self.recv_bytes()
        count = StandaloneMessage.handles_in(body)
        handles = system.collect_handles(self._carrier(), count) if count else []
        return StandaloneMessage(body, handles)

    def poll(self, timeout: float | None = 0.0) -> bool:
        try:
            return background.wait(super().poll, timeout)
        except BrokenPipeError:  # This is how Windows says that `recv` will raise EOFError.
            return True


def _detach(end: Any) -> int:
    handle, end._handle = end._handle, None
    return int(handle)


def adopt(standard: Any, readable: bool = True, writable: bool = True) -> Connection:
    """Return a `Connection` that takes over the handle of a standard one."""
    modes = readable and standard.readable, writable and standard.writable
    return Connection(_detach(standard), *modes)


def pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    first, second = connection.Pipe()
    ends = adopt(first, True, duplex), adopt(second, duplex, True)
    for end in ends:
        system.widen_pipe(end.fileno())
    if system.PIPES_CARRY_HANDLES and not duplex:
        sockets = [system.Handle(_detach(end)) for end in ends]
        first, second = connection.Pipe(duplex=False)
        ends = adopt(first), adopt(second)
        ends[0]._socket, ends[1]._socket = sockets
    ends[0]._mailbox = ends[1]._mailbox = mailbox.create()
    return ends


def _reduce(end: Connection) -> Any:
    standard = vars(reduction.ForkingPickler)["_extra_reducers"][_Standard](end)
    extras = [held and vars(reduction)["DupFd"](held.value) for held in (end._mailbox, end._socket)]
    return _rebuild, (*standard, extras)


def _rebuild(rebuild: Any, args: tuple[Any, ...], extras: list[Any]) -> Connection:
    end = adopt(rebuild(*args))
    end._mailbox, end._socket = (extra and system.Handle(extra.detach()) for extra in extras)
    return end


reduction.register(Connection, _reduce)
