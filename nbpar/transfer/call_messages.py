"""These are the standalone messages of a pool's or an executor's calls.

Unlike a queue's messages, they keep the identity of the objects in them (`transfer.identity`). The
calls of a map refer to the objects in the message of its function, and a result refers to both.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .code.quoted_names import QuotedNames
from .identity.outgoing import CapturedObjects
from .memory.segment_cache import SegmentCache
from .objects.numbering import ObjectTable, TableIndex
from .payload import MappedSegment
from .receiver import Binding, Receiver
from .sender import Sender
from .standalone import MessageReader, StandaloneMessage, new_sender
from .worker_globals import WorkerGlobals

_numbers = itertools.count(1)


class _Opened(NamedTuple):
    """This is a message's object in a worker, with what came with it."""

    obj: Any
    watched: list[Binding]
    mapped: list[MappedSegment]
    objects: TableIndex


@dataclass(eq=False)
class CallMessage(StandaloneMessage):
    """This holds a call, or a function that many calls share."""

    #: A shared function has a number, by which a worker knows that it has opened it.
    number: int = 0
    #: A call has its shared function's message here, if it may refer to the objects in it.
    shared: CallMessage | None = None
    #: In the kernel, a shared function has here what the writers of its calls need to know.
    context: _Context | None = None

    @classmethod
    def of_function(cls, function: Any, segment_cache: SegmentCache) -> CallMessage:
        sender = new_sender(segment_cache)
        message = cls._write(function, sender, [(function, "function")])
        captured = CapturedObjects()
        for table in sender.tables:
            captured.add(table)
        captured.record_early()
        return dataclasses.replace(
            message, number=next(_numbers), context=_Context(captured, sender.extras.quoted)
        )

    @classmethod
    def of_call(
        cls,
        call: Any,
        segment_cache: SegmentCache,
        named: Sequence[tuple[Any, str]],
        shared: StandaloneMessage | None,
    ) -> CallMessage:
        """Pickle a call. ``named`` are parts of it, with what to call each in an error."""
        sender = new_sender(segment_cache)
        if not (isinstance(shared, CallMessage) and shared.context):
            return cls._write(call, sender, named)
        sender.captured = shared.context.captured
        sender.extras.orders_arguments = False
        sender.extras.quoted = shared.context.quoted.continued()
        message = cls._write(call, sender, named)
        message.shared = shared if sender.captured.tables else None
        return message

    @classmethod
    def _write(cls, obj: Any, sender: Sender, named: Sequence[tuple[Any, str]]) -> CallMessage:
        sender.keeps_identity = True
        sender.refer_to_pins()
        plain = StandaloneMessage.write_with(sender, obj, named)
        return cls(plain.body, plain.handles, (plain.keep, sender.tables), plain.generators)

    def open(self, own: WorkerGlobals | None, record: Receiver | None = None) -> Any:
        if own is None:
            return super().open(own, record)
        opened = self._open_once(own) if self.number else self._open(own, bool(record))
        if record:
            record.watched += opened.watched
            record.mapped += opened.mapped
        return opened.obj

    def _open_once(self, own: WorkerGlobals) -> _Opened:
        if self.number not in own.shared:
            own.shared = {self.number: self._open(own, True)}
            own.receiver.of_function = own.shared[self.number].objects
        opened: _Opened = own.shared[self.number]
        return opened

    def _open(self, own: WorkerGlobals, with_mapped: bool) -> _Opened:
        reader = MessageReader(own)
        shared = self.shared._open_once(own).objects if self.shared else TableIndex()
        for table in shared.tables.values():
            reader.captured.add(table)
        obj, unpacker = self.load(reader)
        tables = [t for serial, t in reader.captured.tables.items() if serial not in shared.tables]
        objects = TableIndex()
        if tables or self.shared:
            obj = _with_kept_objects(obj, tables, reader, own, shared)
        for table in tables:
            (objects if self.number else own.receiver.in_chunk).add(table)
        return _Opened(obj, reader.watched, unpacker.mapped() if with_mapped else [], objects)

    def __reduce__(self) -> Any:
        _, args = super().__reduce__()
        return CallMessage, (*args, None, (), self.number, self.shared)


class _Context(NamedTuple):
    """This is what the sender of a shared function found in it."""

    captured: CapturedObjects
    quoted: QuotedNames


def _with_kept_objects(
    obj: Any,
    tables: list[ObjectTable],
    reader: MessageReader,
    own: WorkerGlobals,
    shared: TableIndex,
) -> Any:
    """Make all that a message brought use the objects of the globals that the worker kept."""
    substitution = own.match_objects(reader.refreshed, shared)
    if substitution.old_of:
        obj = substitution.apply_safely(obj)
        for table in tables:
            table.objects = [substitution.old_of.get(id(new), new) for new in table.objects]
    reader.watched = [
        binding._replace(value=own.given(binding.home, binding.name))
        if any(binding.home is home and binding.name == name for home, name, _ in reader.refreshed)
        else binding
        for binding in reader.watched
    ]
    return obj
