"""These pipes carry standalone messages, and so can carry a cell's objects and shared segments."""

from multiprocessing import connection, reduction
from typing import Any

from nbpar import system
from nbpar.errors import TransferError
from nbpar.runtime.common import background
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.state import STATE
from nbpar.transfer.standalone import StandaloneMessage

_Standard: Any = getattr(connection, "PipeConnection", None) or connection.Connection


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

    def send(self, obj: object) -> None:
        self._check_closed()
        self._check_writable()
        self.send_message(pack(obj))

    def recv(self) -> Any:
        return self.receive_message().open(STATE.run.globals)

    def send_message(self, message: StandaloneMessage) -> None:
        self.send_bytes(message.body)
        if message.handles:
            system.attach_handles(self.fileno(), message.handles)

    def receive_message(self) -> StandaloneMessage:
        if background.CELL.viewers:
            self.poll(None)  # This keeps the dashboard up to date during the wait.
        body = self.recv_bytes()
        count = StandaloneMessage.handles_in(body)
        handles = system.collect_handles(self.fileno(), count) if count else []
        return StandaloneMessage(body, handles)

    def poll(self, timeout: float | None = 0.0) -> bool:
        try:
            return background.wait(super().poll, timeout)
        except BrokenPipeError:  # This is how Windows says that `recv` will raise EOFError.
            return True


def adopt(standard: Any, readable: bool = True, writable: bool = True) -> Connection:
    """Return a `Connection` that takes over the handle of a standard one."""
    handle, standard._handle = standard._handle, None
    return Connection(handle, readable and standard.readable, writable and standard.writable)


def pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    # Even a one-way pipe is made from a two-way one, since only a socket pair carries descriptors.
    first, second = connection.Pipe()
    return adopt(first, True, duplex), adopt(second, duplex, True)


def _reduce(end: Connection) -> Any:
    return _rebuild, vars(reduction.ForkingPickler)["_extra_reducers"][_Standard](end)


def _rebuild(rebuild: Any, args: tuple[Any, ...]) -> Connection:
    return adopt(rebuild(*args))


reduction.register(Connection, _reduce)
