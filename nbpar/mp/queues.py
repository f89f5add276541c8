"""These queues pickle an item in `put`, so that a failure is raised in the caller.

The standard classes still do the locking, buffering and feeding, but they only see a key. On each
side of the pipe, that key stands for a standalone message, which is what really crosses.
"""

import contextlib
import functools
import itertools
import pickle
from multiprocessing import queues
from types import FunctionType
from typing import Any

from nbpar.errors import NbparError
from nbpar.runtime.common.state import STATE
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.standalone import Backlog, StandaloneMessage
from .connections import Connection, pack, pipe

_keys = itertools.count()
#: A subclass whose code names one of these handles the items or the pipe itself.
_INTERNALS = {"_buffer", "_feed", "_reader", "_recv_bytes", "_send_bytes", "_writer"}
_Untyped: Any = object


def _send(writer: Connection, messages: dict[int, StandaloneMessage], key: bytes) -> None:
    writer.send_message(messages.pop(pickle.loads(key)))


def _receive(reader: Connection, messages: dict[int, StandaloneMessage]) -> bytes:
    messages[key := next(_keys)] = reader.receive_message()
    return pickle.dumps(key)


def _replace_pipe(queue: Any) -> None:
    queue._reader.close()
    queue._writer.close()
    queue._reader, queue._writer = pipe(duplex=False)


class _MessageQueue(_Untyped):  # type: ignore[misc]
    def __init__(self, maxsize: int = 0, *, ctx: Any) -> None:
        super().__init__(maxsize, ctx=ctx)
        self._use_messages()

    def _use_messages(self) -> None:
        _replace_pipe(self)
        self._reset()

    def _reset(self, after_fork: bool = False) -> None:
        super()._reset(after_fork)
        self._messages: dict[int, StandaloneMessage] = {}
        self._backlog = Backlog()
        # With bound methods here, the feeder thread would keep the queue alive.
        self._send_bytes = functools.partial(_send, self._writer, self._messages)
        self._recv_bytes = functools.partial(_receive, self._reader, self._messages)

    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        self._messages[key := next(_keys)] = self._backlog.admit(pack(obj))
        try:
            super().put(key, block, timeout)
        except Exception:
            del self._messages[key]
            raise

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        return self._messages.pop(super().get(block, timeout)).open(STATE.run.globals)


class Queue(_MessageQueue, queues.Queue):  # type: ignore[type-arg]
    """This is a `multiprocessing.Queue` of standalone messages."""


class JoinableQueue(_MessageQueue, queues.JoinableQueue):  # type: ignore[type-arg]
    """This is a `multiprocessing.JoinableQueue` of standalone messages."""


class SimpleQueue(queues.SimpleQueue):  # type: ignore[type-arg]
    """This is a `multiprocessing.SimpleQueue` of standalone messages."""

    _reader: Connection
    _writer: Connection
    _rlock: Any
    _wlock: Any

    def __init__(self, *, ctx: Any) -> None:
        super().__init__(ctx=ctx)
        self._use_messages()

    def _use_messages(self) -> None:
        _replace_pipe(self)
        self._poll = self._reader.poll

    def get(self) -> Any:
        with self._rlock:
            message = self._reader.receive_message()
        return message.open(STATE.run.globals)

    def put(self, obj: object) -> None:
        message = pack(obj)
        with self._wlock or contextlib.nullcontext():  # Windows writes atomically, with no lock.
            self._writer.send_message(message)


#: Each standard class with nbpar's. `JoinableQueue` is a `Queue` too, so it comes first.
_OURS: dict[type, type] = {
    queues.JoinableQueue: JoinableQueue,
    queues.Queue: Queue,
    queues.SimpleQueue: SimpleQueue,
}


def convert(queue: Any) -> None:
    """Make a new standard queue into nbpar's, unless its class handles the items or their errors."""
    kind = type(queue)
    if isinstance(queue, (_MessageQueue, SimpleQueue)) or hasattr(queue, "pending_work_items"):
        return
    added = [vars(base) for base in kind.__mro__ if base not in _OURS]
    methods = [m for members in added for m in members.values() if isinstance(m, FunctionType)]
    handles_errors = any("_on_queue_feeder_error" in members for members in added)
    if not handles_errors and not any(
        _INTERNALS & names_in(method.__code__).mentioned for method in methods
    ):
        queue.__class__ = _converted_class(kind)
        queue._use_messages()


def _converted_class(kind: type) -> type:
    ours = next(ours for standard, ours in _OURS.items() if issubclass(kind, standard))
    if kind in _OURS:
        return ours
    members = {"__module__": kind.__module__, "__reduce__": _reduce_subclass}
    return type(kind.__name__, (kind, ours), members)


def _reduce_subclass(queue: Any) -> Any:
    """Reduce a queue with the attributes that its class added, as a forked process would have."""
    kind: Any = type(queue).__bases__[0]
    state, added = queue.__getstate__(), {}
    if kind.__getstate__.__module__ == queues.__name__:
        added = vars(queue).copy()
        standard: Any = object.__new__(type(queue).__bases__[1])
        standard.__setstate__(state)
        for name in vars(standard):
            added.pop(name, None)
    return _new_converted, (kind,), (state, added), None, None, _fill_subclass


def _new_converted(kind: type) -> Any:
    return object.__new__(_converted_class(kind))


def _fill_subclass(queue: Any, both: tuple[Any, dict[str, Any]]) -> None:
    queue.__setstate__(both[0])
    vars(queue).update(both[1])


class _CallQueue(_MessageQueue):
    def put(self, obj: object, block: bool = True, timeout: float | None = None) -> None:
        try:
            super().put(obj, block, timeout)
        except NbparError as error:
            self._on_queue_feeder_error(error, obj)  # This fails that call's future.

    def __reduce__(self) -> Any:
        return object.__new__, (Queue,), self.__getstate__()


@functools.cache
def _call_queue(kind: type) -> type:
    return type(kind.__name__, (_CallQueue, kind), {})


def convert_call_queue(queue: Any) -> None:
    """Convert the standard queue that a `ProcessPoolExecutor` makes, whatever its context.

    The executor starts a process before it first uses the queue, and that is when this is called.
    """
    is_for_calls = isinstance(queue, queues.Queue) and hasattr(queue, "pending_work_items")
    if is_for_calls and not isinstance(queue, _CallQueue):
        queue.__class__ = _call_queue(queue.__class__)
        queue._use_messages()
