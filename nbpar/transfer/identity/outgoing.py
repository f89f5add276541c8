"""This module numbers the objects that go to the workers, and refers to those that they have."""

import itertools
import operator
from collections.abc import Iterable
from typing import Any

from nbpar.transfer.objects.numbering import ObjectTable, TableIndex, compares_by_identity
from nbpar.transfer.payload import current_unpacker
from nbpar.transfer.reducers import rng
from nbpar.transfer.reducers.base import Reducer
from .digests import StateDigester

#: Before an iterator is first read, this many captured objects and bytes of theirs are recorded.
_EARLY_OBJECTS, _EARLY_BYTES = 100, 2 << 20
#: An item counts as unchanged if this many of the objects nearest to it are.
_CHECKED_OBJECTS = 32
#: From this length on, a list of numbered objects stands for its members in a table.
_LONG_LIST = 100

#: A check says whether an object differs from its record, and which numbered objects it holds.
_Check = tuple[bool, list[Any]]


class CapturedObjects(TableIndex):
    """These are the numbered objects in a run's definitions, which every worker has.

    A generator may change such an object and then yield it. The workers' copy is then out of date,
    so the item must travel in full. To notice that, this records digests: of a few objects before
    the first item is read, and of the rest when an item first turns out to be one of their kind.
    """

    def __init__(self) -> None:
        super().__init__()
        self._digests: dict[int, bytes | None] = {}
        self._recorded_early = False
        self._recorded_tables = 0

    def record_early(self) -> None:
        if self._recorded_early or not self.tables:
            return
        self._recorded_early = True
        digester = StateDigester(_id_if_numbered, _EARLY_BYTES)
        for obj in itertools.islice(self, _EARLY_OBJECTS):
            if digest := digester.digest(obj):
                self._digests[id(obj)] = digest

    def record_all(self) -> None:
        if self._recorded_tables < len(self.tables):
            self._recorded_tables = len(self.tables)
            digester, digests = StateDigester(_id_if_numbered), self._digests
            digests.update({id(o): digester.digest(o) for o in self if id(o) not in digests})

    def has_changed(self, obj: Any, digester: StateDigester, seen: dict[int, _Check]) -> bool:
        """Compare an object with its record. ``seen`` has the checks made with this digester."""
        nearest = {id(obj): obj}
        queue = [obj]
        for part in itertools.islice(queue, _CHECKED_OBJECTS):
            if id(part) not in seen:
                digester.reached = []
                digest = digester.digest(part)
                seen[id(part)] = digest != self._digests.get(id(part), digest), digester.reached
            differs, held = seen[id(part)]
            if differs:
                return True
            for other in held[:_CHECKED_OBJECTS]:
                if id(other) not in nearest and id(other) in self._digests:
                    queue.append(nearest.setdefault(id(other), other))
        return False


def _id_if_numbered(obj: Any) -> int | None:
    return id(obj) if is_numbered(type(obj)) else None


def is_numbered(kind: type) -> bool:
    # A random generator gets a stream of its own in each worker, so it is not the same object.
    return compares_by_identity(kind) and not rng.is_generator(kind)


class Numbering:
    """This lists the objects that one pickle holds in full, and refers to the ``captured`` ones.

    If the notebook's objects are ``frozen``, none can have changed since it was captured.
    """

    def __init__(self, captured: CapturedObjects, *, frozen: bool) -> None:
        self._captured, self._frozen = captured, frozen
        self.objects: list[Any] = []
        self._lists: list[tuple[int, list[Any]]] = []

    def wrap(self, reducer: Reducer, kind: type) -> Reducer:
        """Return the reducer to use for a type in the place of its usual one."""
        if not is_numbered(kind):
            return reducer
        captured, frozen, add = self._captured, self._frozen, self.objects.append

        def number(pickler: Any, obj: Any) -> Any:
            add(obj)
            return reducer(pickler, obj)

        if not captured.has_kind(kind):
            return number
        if not frozen:
            captured.record_all()
        digester, seen = StateDigester(_id_if_numbered), dict[int, _Check]()

        def refer_or_number(pickler: Any, obj: Any) -> Any:
            key = captured.key_of(obj)
            if key is not None and (frozen or not captured.has_changed(obj, digester, seen)):
                return _find, (key,)
            return number(pickler, obj)

        return refer_or_number

    def note_value(self, value: Any) -> None:
        """Note a value that is about to be pickled. A long list can make the table shorter."""
        if type(value) is list and len(value) >= _LONG_LIST:
            self._lists.append((len(self.objects), value))

    def reduce_table(self, table: ObjectTable) -> Any:
        """Return the reduction that gives the receiver the table of `objects`."""
        objects, parts, done = self.objects, list[list[Any]](), 0
        for start, members in self._lists:
            end = start + len(members)
            inside = itertools.islice(objects, start, end)
            if done <= start and end <= len(objects) and all(map(operator.is_, inside, members)):
                parts += objects[done:start], members
                done = end
        return _add_table, (table.serial, [*parts, objects[done:]])


def _add_table(serial: int, parts: Iterable[list[Any]]) -> None:
    objects = list(itertools.chain.from_iterable(parts))
    current_unpacker.get().receiver.captured.add(ObjectTable(serial, objects))


def _find(key: int) -> Any:
    return current_unpacker.get().receiver.captured.find(key)
