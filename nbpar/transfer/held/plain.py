"""This module lets workers hold a long container that has only built-in types in it.

The kernel still reads all of it for every run, since that is how a change is seen. What is saved is
the larger part of the time, in which every worker rebuilds it. Both sides read it with `marshal`,
which is several times quicker than pickle on such data.
"""

import gc
import hashlib
import itertools
import marshal
import pickle
import sys
from collections.abc import Iterable
from typing import Any

from nbpar import system
from nbpar.transfer.packing import payload_of_plain
from nbpar.transfer.payload import Payload
from .offers import OFFERS, Offer

#: A container is worth holding from this length on, if it is written in this many bytes.
_LONG, LARGE = 10_000, 1 << 20
#: A copy takes about this many bytes for each member, and all may take this share of free memory.
_MEMBER_BYTES, _MEMORY_SHARE = 64, 0.25
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset})
#: `bytes` is missing, because `marshal` writes an array with the same contents in the same way.
_PLAIN = _CONTAINERS | {int, float, complex, bool, str, type(None)}
_DEEPEST = 8


def _shared_ids(containers: list[Any]) -> Iterable[int]:
    """Return the ids of those that something other than their one parent and this list refers to."""
    parent: list[Any] = [[]]
    (usual,) = map(sys.getrefcount, [*parent])
    if max(map(sys.getrefcount, containers)) <= usual:
        return ()
    return map(
        id, itertools.compress(containers, map(usual.__lt__, map(sys.getrefcount, containers)))
    )


def container_ids(value: Any, most_members: float) -> list[int] | None:
    """Return the ids of a value and of its shared containers, or None if it is not plain or is deep.

    This takes a whole level at a time, so that no Python code runs for each member.
    """
    found, level = [id(value)], [value]
    for _ in range(_DEEPEST):
        if not (kinds := set(map(type, level))) <= _PLAIN:
            return None
        if kinds.isdisjoint(_CONTAINERS):
            return found
        if kinds & _CONTAINERS == {list}:  # The collector knows every list, and is quicker to ask.
            level = list(filter(gc.is_tracked, level))
        elif not kinds <= _CONTAINERS:
            level = list(itertools.compress(level, map(_CONTAINERS.__contains__, map(type, level))))
        if (most_members := most_members - sum(map(len, level))) < 0:
            return None
        found += _shared_ids(level)
        level = gc.get_referents(*level)  # This leaves out a dict's keys only if all are strings.
    return None


def digest_of(value: Any) -> bytes:
    """Return a digest of a plain value. It also changes if other code refers to one of its parts."""
    return hashlib.sha256(marshal.dumps(value)).digest()


class _PlainOffer(Offer):
    def __init__(self, data: bytes) -> None:
        super().__init__(hashlib.sha256(data).hexdigest(), len(data), is_plain=True)
        self._data: bytes | Payload = data

    def __reduce__(self) -> Any:
        return marshal.loads, (self._data,)

    def payload(self, *, remote: bool) -> Payload:
        if not isinstance(self._data, Payload):  # As a pin does, it comes with its definitions.
            self._data = payload_of_plain(memoryview(pickle.dumps((self, []), 5)), "The data")
        return self._data


class HeldContainer:
    """This is pickled in the place of a long container."""

    def __init__(self, value: Any, offer: Offer, ids: list[int]) -> None:
        #: The ids are those of the value, and of the containers in it that other objects may have too.
        self.value, self.offer, self.ids = value, offer, ids

    @classmethod
    def of(cls, value: Any) -> "HeldContainer | None":
        """Return the stand-in for a value, or None if it must be sent in the usual way."""
        if type(value) not in (dict, list, tuple) or len(value) < _LONG:
            return None
        room = _MEMORY_SHARE * system.memory().spare / system.granted_cpus()
        if (ids := container_ids(value, room / _MEMBER_BYTES)) is None:
            return None
        if not LARGE <= len(data := marshal.dumps(value)) < room:
            return None
        offer = _PlainOffer(data)
        return cls(value, OFFERS.by_key.setdefault(offer.key, offer), ids)

    def __reduce__(self) -> Any:
        return self.offer.reference()


def entangled(held: Iterable[HeldContainer], pickled: set[int]) -> list[HeldContainer]:
    """Return those that have a container in common with another, or with the ``pickled`` ids.

    A separate pickle would turn that one container into two.
    """
    found, waiting, keys = [], list(held), set[str]()
    while waiting:
        each = waiting.pop()
        # Two equal values would have one key, and so one copy.
        if each.offer.key in keys or not pickled.isdisjoint(each.ids):
            found.append(each)
        keys.add(each.offer.key)
        pickled.update(each.ids if waiting else ())
    return found
