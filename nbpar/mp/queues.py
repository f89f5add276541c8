"""Queues whose `put` pickles in the caller, and raises there.

The stock classes still do the locking, buffering and feeding. What passes through them is a
ticket, which stands for a letter on either side of the pipe.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from multiprocessing import queues
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common.state import STATE
from nbpar.transfer.standalone import Backlog, StandaloneMessage

from .connections import Connection, pipe, write

_tickets = itertools.count()
_Untyped: Any = object


def _send(writer: Connection, letters: dict[int, StandaloneMessage], ticket: bytes) -> None:
    writer.send_letter(letters.pop(pickle.loads(ticket)))


def _receive(reader: Connection, letters: dict[int, StandaloneMessage]) -> bytes:
    letters[ticket := next(_tickets)] = reader.receive_letter()
    return pickle.dumps(ticket)


def _rewire(queue: Any) -> None:
    queue._reader.close()
    queue._writer.close()
    queue._reader, queue._writer = pipe(duplex=False)


class _Lettered(_Untyped):  # type: ignore[misc]
    def __init__(self, maxsize: int = 0, *, ctx: Any) -> None:
        super().__init__(maxsize, ctx=ctx)
        _rewire(self)
        self._reset()

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)
        self._letters: dict[int, StandaloneMessage] = {}
        self._backlog = Backlog()
        # Not bound methods: the feeder thread would keep the queue alive.
        self._send_bytes = functools.partial(_send, self._writer, self._letters)
        self._recv_bytes = functools.partial(_receive, self._reader, self._letters)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        self._letters[ticket := next(_tickets)] = self._backlog.admit(write(obj))
        try:
            super().put(ticket, block, timeout)
        except Exception:
            del self._letters[ticket]
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._letters.pop(super().get(block, timeout)).open(STATE.run.globals)


class Queue(_Lettered, queues.Queue):  # type: ignore[type-arg]
    pass


class JoinableQueue(_Lettered, queues.JoinableQueue):  # type: ignore[type-arg]
    pass


class SimpleQueue(queues.SimpleQueue):  # type: ignore[type-arg]
    _reader: Connection
    _writer: Connection
    _rlock: Any
    _wlock: Any

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        _rewire(self)
        self._poll = self._reader.poll

    def get(self) -> Any:
        with self._rlock:
            letter = self._reader.receive_letter()
        return letter.open(STATE.run.globals)

    def put(self, obj: object) -> None:
        letter = write(obj)
        if self._wlock is None:  # Windows writes a whole message at once.
            return self._writer.send_letter(letter)
        with self._wlock:
            return self._writer.send_letter(letter)


class _CallQueue(_Lettered):
    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except NbparError as error:
            self._on_queue_feeder_error(error, obj)  # which fails that call's future

    def __reduce__(self) -> Any:
        return object.__new__, (Queue,), self.__getstate__()


@functools.cache
def _call_queue(kind: type) -> type:
    return type(kind.__name__, (_CallQueue, kind), {})


def take_over_calls(queue: Any) -> None:
    """`ProcessPoolExecutor` makes a stock queue for its calls, whatever its context.

    It starts a process before it first uses the queue, and that is when this is called.
    """
    calls: Any = queue
    is_for_calls = isinstance(queue, queues.Queue) and hasattr(queue, "pending_work_items")
    if is_for_calls and not isinstance(calls, _CallQueue):
        calls.__class__ = _call_queue(calls.__class__)
        _rewire(calls)
        calls._reset()
