"""Standalone messages serve queues and executors, where the sender cannot know what the receiver
already has.

Such a message carries the definitions and globals that it needs. The receiver decides what to do
with them: it leaves alone a class that it has, and takes globals only from its starter.
"""

from __future__ import annotations

import dataclasses
import os
import pickle
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from nbpar import system
from nbpar.system.address import Piece, address_of
from .memory.segment_cache import SegmentCache
from .payload import INLINE, Endpoint, Payload, Unpacker
from .pickler import dump_plain
from .receiver import Binding, Receiver, note_sources
from .reducers.process_objects import CarriedHandle
from .sender import Sender
from .worker_globals import WorkerGlobals

#: No pickle starts with this, so plain data can travel as a plain pickle.
_MARK = b"\0"


def new_sender(segment_cache: SegmentCache) -> Sender:
    return Sender(vars(sys.modules["__main__"]), segment_cache, standalone=True)


class MessageReader(Endpoint):
    """This is the end that opens one message. It takes globals only from the process's starter."""

    def __init__(self, own: WorkerGlobals | None) -> None:
        super().__init__({"__name__": "__main__"})
        self._home = own
        self.watched: list[Binding] = []
        #: These are the home, name and new copy of each global that the worker has not set itself.
        self.refreshed: list[tuple[Any, str, Any]] = []

    def note_sender(self, pid: int) -> None:
        if self._home and self._home.starter == pid:
            self.from_starter, self.namespace = True, self._home.receiver.namespace
        else:
            self._home = None

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        if isinstance(home, dict) and not (self._home and home is self.namespace):
            home[name] = value
        elif self._home and home is not None:
            new, value = value, self._home.refresh(home, name, value)
            if value is not None:
                self.refreshed.append((home, name, new))
        if watched and value is not None:
            self.watched.append(Binding(label, value, home, name))


@dataclass(eq=False)
class StandaloneMessage:
    """This is a pickled object that any process can open, with no definitions sent before it."""

    body: bytes | memoryview
    handles: list[system.Handle]
    #: The sender must hold on to this while the message is on its way.
    keep: object = None
    generators: Sequence[tuple[str, Any]] = ()

    @classmethod
    def write(
        cls, obj: object, segment_cache: SegmentCache, named: Sequence[tuple[Any, str]] = ()
    ) -> StandaloneMessage:
        """Pickle an object. ``named`` are parts of it, with what to call each in an error."""
        if (plain := dump_plain(obj)) is not None:
            return cls(plain, [])
        sender = new_sender(segment_cache)
        sender.extras.orders_arguments = False
        return cls.write_with(sender, obj, named)

    @classmethod
    def write_with(
        cls, sender: Sender, obj: object, named: Sequence[tuple[Any, str]]
    ) -> StandaloneMessage:
        named = named or [(obj, "item")]
        labels = [v for value, name in named for v in sender.labelled(value, name)]
        sender.define((labels, obj))
        [payload] = sender.definitions
        body = _MARK + pickle.dumps((os.getpid(), payload.wire(), {}), 5)
        return cls(body, payload.handles, (payload.keep, sender.known), sender.generators)

    @staticmethod
    def handles_in(body: bytes) -> int:
        """Return how many handles follow a body on the wire."""
        if body[:1] != _MARK:
            return 0
        _, wire, flat = pickle.loads(memoryview(body)[1:])
        return int(wire[3]) - len(flat)

    def flattened(self, spare: Collection[int] = ()) -> StandaloneMessage:
        """Return a copy with the segments' bytes inside, unless their handles are in ``spare``."""
        if not self.handles:
            return self
        sender_pid, wire, _ = pickle.loads(memoryview(self.body)[1:])
        payload = Payload.from_wire(wire, list(self.handles))
        first = len(payload.handles) - len(payload.segments)
        flat = {
            at: bytes(system.map_segment(self.handles[at], size, "read"))
            for at, size in enumerate(payload.segments, first)
            if self.handles[at].value not in spare
        }
        handles = [handle for at, handle in enumerate(self.handles) if at not in flat]
        body = _MARK + pickle.dumps((sender_pid, wire, flat), 5)
        return dataclasses.replace(self, body=body, handles=handles)

    def open(self, own: WorkerGlobals | None, record: Receiver | None = None) -> Any:
        """Return the object. ``record`` is told which variables came, for a `Baseline` of them."""
        if self.body[:1] != _MARK:
            return pickle.loads(self.body)
        obj, unpacker = self.load(reader := MessageReader(own))
        if record:
            record.watched += reader.watched
            record.mapped += unpacker.mapped()
        return obj

    def load(self, reader: MessageReader) -> tuple[Any, Unpacker]:
        sender_pid, wire, flat = pickle.loads(memoryview(self.body)[1:])
        handles = list(self.handles)
        for at, data in flat.items():
            handles.insert(at, segment := system.create_segment(len(data)))
            system.write_segment(segment, len(data), [Piece(0, address_of(data), len(data))])
        reader.note_sender(sender_pid)
        unpacker = Unpacker(Payload.from_wire(wire, handles), reader)
        (_, obj), (_, _, sources) = unpacker.load()
        note_sources(sources)
        return obj, unpacker

    def __reduce__(self) -> Any:
        # Out of band, a large body is copied once on its way and not four times.
        body = pickle.PickleBuffer(self.body) if len(self.body) > INLINE else bytes(self.body)
        return StandaloneMessage, (body, list(map(CarriedHandle, self.handles)))


class Backlog:
    """This is a bound on the descriptors that a process's waiting messages hold."""

    MOST = 32

    def __init__(self) -> None:
        self._waiting: weakref.WeakSet[StandaloneMessage] = weakref.WeakSet()
        self._lock = threading.Lock()

    def admit(self, message: StandaloneMessage) -> StandaloneMessage:
        if not message.handles:
            return message
        with self._lock:
            held = {handle.value for waiting in self._waiting for handle in waiting.handles}
            if held.issuperset(handle.value for handle in message.handles):
                return message
            if len(held) < self.MOST:
                self._waiting.add(message)
                return message
        return message.flattened(held)
