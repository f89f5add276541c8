"""Self-contained messages, for queues and executors, where the sender cannot know what the
receiver already has.

A letter carries the definitions and globals that it needs. The receiver decides what to do with
them: a class that it has is left alone, and only its own starter's globals enter its namespace.
"""

from __future__ import annotations

import os
import pickle
import sys
import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from .. import system
from ..system.address import Piece, address_of
from .changes import fingerprint
from .definitions import is_code
from .inheritance import Carried
from .parcel import Arrival, Parcel
from .pickler import dump_plain
from .session import Origin, Replica, note_sources
from .stash import Stash

#: No pickle starts with this, so plain data can travel as a plain pickle.
_MARK = b"\0"


class Household:
    """A worker's namespace, as its starter's letters keep it up to date."""

    def __init__(self, replica: Replica, starter: int) -> None:
        self.replica, self.starter = replica, starter
        self._received: dict[str, tuple[Any, bytes | None]] = {}

    def remember(self) -> None:
        """Let letters also refresh the globals that came with the start of the run."""
        for binding in self.replica.watched:
            if binding.home is self.replica.namespace:
                self._received[binding.name] = binding.value, _print(binding.value)

    def refresh(self, name: str, value: Any) -> None:
        """Take a value that the starter has changed, but keep what the worker set or filled."""
        namespace, (before, printed) = (
            self.replica.namespace,
            self._received.get(name, (self, None)),
        )
        if name in namespace and namespace[name] is not before:
            return
        if (now := _print(value)) is None or now != printed:
            namespace[name] = value
            self._received[name] = value, now


def _print(value: Any) -> bytes | None:
    return None if is_code(value) else fingerprint(value)


#: This process's, while it is a worker in a run.
households: list[Household] = []


class _Reader:
    updates_classes = False

    def __init__(self, sender: int) -> None:
        self._home = next((home for home in households if home.starter == sender), None)
        self.from_starter = self._home is not None
        self.namespace = self._home.replica.namespace if self._home else {"__name__": "__main__"}

    def bind(self, home: Any, name: str, label: str, watched: bool, value: Any) -> None:
        if self._home and home is self.namespace:
            self._home.refresh(name, value)
        elif isinstance(home, dict):
            home[name] = value
        elif self._home and home is not None:
            self._home.replica.bind(home, name, label, False, value)


@dataclass(eq=False)
class Letter:
    body: bytes | memoryview
    handles: list[system.Handle]
    #: What the sender must hold on to while the letter is on its way.
    keep: object = None

    @classmethod
    def write(cls, obj: object, stash: Stash, named: Sequence[tuple[Any, str]] = ()) -> Letter:
        """``named`` are parts of ``obj``, with what to call each in an error."""
        if (plain := dump_plain(obj)) is not None:
            return cls(plain, [])
        origin = Origin(vars(sys.modules["__main__"]), stash, letter=True)
        labels = [
            v for value, name in named or [(obj, "item")] for v in origin.labelled(value, name)
        ]
        origin.define((labels, obj))
        [parcel] = origin.definitions
        body = _MARK + pickle.dumps((os.getpid(), parcel.wire(), {}), 5)
        return cls(body, parcel.handles, (parcel.keep, origin.known))

    @staticmethod
    def handles_in(body: bytes) -> int:
        """How many handles follow a body on the wire."""
        if body[:1] != _MARK:
            return 0
        _, wire, flat = pickle.loads(memoryview(body)[1:])
        return int(wire[3]) - len(flat)

    def flattened(self, spare: Collection[int] = ()) -> Letter:
        """The same letter with its segments' bytes inside, except those with a handle in ``spare``."""
        if not self.handles:
            return self
        sender, wire, _ = pickle.loads(memoryview(self.body)[1:])
        parcel = Parcel.from_wire(wire, list(self.handles))
        flat = {
            at: bytes(system.map_segment(self.handles[at], size, "read"))
            for at, size in enumerate(parcel.segments, len(parcel.handles) - len(parcel.segments))
            if self.handles[at].value not in spare
        }
        handles = [handle for at, handle in enumerate(self.handles) if at not in flat]
        return Letter(_MARK + pickle.dumps((sender, wire, flat), 5), handles, self.keep)

    def open(self) -> Any:
        if self.body[:1] != _MARK:
            return pickle.loads(self.body)
        sender, wire, flat = pickle.loads(memoryview(self.body)[1:])
        handles = list(self.handles)
        for at, data in flat.items():
            handles.insert(at, segment := system.create_segment(len(data)))
            system.write_segment(segment, len(data), [Piece(0, address_of(data), len(data))])
        (_, obj), (_, _, sources) = Arrival(Parcel.from_wire(wire, handles), _Reader(sender)).load()
        note_sources(sources)
        return obj

    def __reduce__(self) -> Any:
        return Letter, (bytes(self.body), list(map(Carried, self.handles)))


class Backlog:
    """Bounds the descriptors that a sender's waiting letters hold."""

    MOST = 32

    def __init__(self) -> None:
        self._letters: weakref.WeakSet[Letter] = weakref.WeakSet()
        self._lock = threading.Lock()

    def admit(self, letter: Letter) -> Letter:
        if not letter.handles:
            return letter
        with self._lock:
            held = {handle.value for waiting in self._letters for handle in waiting.handles}
            if held.issuperset(handle.value for handle in letter.handles):
                return letter
            if len(held) < self.MOST:
                self._letters.add(letter)
                return letter
        return letter.flattened(held)
