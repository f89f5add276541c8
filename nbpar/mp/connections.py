"""Pipes that carry letters, and so cell-defined objects and shared segments."""

from __future__ import annotations

from multiprocessing import connection, reduction
from typing import Any

from nbpar import system
from nbpar.errors import TransferError
from nbpar.runtime.common import background
from nbpar.runtime.common.segments import SEGMENT_CACHE
from nbpar.runtime.common.state import STATE
from nbpar.transfer.standalone import StandaloneMessage

_Stock: Any = getattr(connection, "PipeConnection", None) or vars(connection)["Connection"]


def write(obj: object) -> StandaloneMessage:
    background.follow_cell()
    letter = StandaloneMessage.write(obj, SEGMENT_CACHE)
    if not system.PIPES_CARRY_HANDLES and (letter := letter.flattened()).handles:
        raise TransferError(
            "On this system a lock, queue, pipe or shared value cannot go through a queue or pipe.\n"
            "  Pass it when the process starts, as in Process(target=work, args=(lock,))."
        )
    return letter


class Connection(_Stock):  # type: ignore[misc]
    def send(self, obj: object) -> None:
        self._check_closed()
        self._check_writable()
        self.send_letter(write(obj))

    def recv(self) -> Any:
        return self.receive_letter().open(STATE.run.globals)

    def send_letter(self, letter: StandaloneMessage) -> None:
        self.send_bytes(letter.body)
        if letter.handles:
            system.attach_handles(self.fileno(), letter.handles)

    def receive_letter(self) -> StandaloneMessage:
        if background.CELL.viewers:
            self.poll(None)
        body = self.recv_bytes()
        count = StandaloneMessage.handles_in(body)
        return StandaloneMessage(
            body, system.collect_handles(self.fileno(), count) if count else []
        )

    def poll(self, timeout: float | None = 0.0) -> bool:
        try:
            return background.wait(super().poll, timeout)
        except BrokenPipeError:  # How Windows says that `recv` will raise EOFError.
            return True


def adopt(stock: Any, readable: bool = True, writable: bool = True) -> Connection:
    """Take over a stock connection's end."""
    handle, stock._handle = stock._handle, None
    return Connection(handle, readable and stock.readable, writable and stock.writable)


def pipe(duplex: bool = True) -> tuple[Connection, Connection]:
    # Always two-way underneath: that is a socket pair, and only those carry descriptors.
    first, second = connection.Pipe()
    return adopt(first, True, duplex), adopt(second, duplex, True)


def _reduce(end: Connection) -> Any:
    return _rebuild, vars(reduction.ForkingPickler)["_extra_reducers"][_Stock](end)


def _rebuild(rebuild: Any, args: tuple[Any, ...]) -> Connection:
    return adopt(rebuild(*args))


reduction.register(Connection, _reduce)
