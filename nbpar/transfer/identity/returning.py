"""This module turns the unchanged objects in a result back into the notebook's own."""

import copyreg
import io
import marshal
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from nbpar.transfer.objects.numbering import TableIndex, find_sent, serial_of
from nbpar.transfer.payload import current_unpacker
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers.base import Reducer
from .digests import MARSHALLED, StateDigester

_NEW_OBJECT = vars(copyreg)["__newobj__"]
_NO_MEMBERS = (), (None,), (None, None), (None, None, None)


class ResultPickler(Pickler):
    """This is a worker's pickler, which marks the objects that came from the notebook."""

    def __init__(self, tokens: dict[int, int], indexes: Sequence[TableIndex]) -> None:
        super().__init__(io.BytesIO(), tokens)
        self._indexes = [index for index in indexes if index.tables]
        self._marked: dict[int, Any] = {}
        self._keys: dict[int, int] = {}
        #: These are the keys of the marked objects that hold more than atoms.
        self._nested: list[int] = []

    def choose(self, kind: type) -> Reducer:
        reducer = super().choose(kind)
        indexes = [index for index in self._indexes if index.has_kind(kind)]
        if not indexes:
            return reducer

        def reduce(pickler: ResultPickler, obj: Any) -> Any:
            reduction = reducer(pickler, obj)
            for index in indexes:
                if (key := index.key_of(obj)) is not None:
                    return pickler._mark(key, obj, reduction)
            return reduction

        return reduce

    def _mark(self, key: int, obj: Any, reduction: Any) -> Any:
        if reduction is NotImplemented:
            reduction = obj.__reduce_ex__(5)
        # Pickle itself would add members to the notebook's object, so such an object is copied.
        if isinstance(reduction, str) or reduction[3:] not in _NO_MEMBERS:
            return reduction
        self._marked[key], self._keys[id(obj)] = obj, key
        state = reduction[2] if len(reduction) > 2 else None
        make, args = reduction[:2]
        if make is _NEW_OBJECT and len(args) == 1 and _is_flat(state):
            return _own_or_new_flat, (key, args[0], state)
        self._nested.append(key)
        return _own_or_new, (key, make, *args), state, None, None, _fill_if_new

    def digests(self) -> dict[int, bytes | None]:
        """Return by key the digest of each marked object that holds another, or is held by one.

        The rest hold only atoms, and are compared more quickly as they are unpickled.
        """
        keys = self._keys
        digester = StateDigester(lambda obj: keys.get(id(obj)))
        found = {key: digester.digest(self._marked[key]) for key in self._nested}
        held = {keys[id(obj)]: obj for obj in digester.reached}
        return found | {key: digester.digest(obj) for key, obj in held.items() if key not in found}


def _is_flat(state: Any) -> bool:
    if type(state) is not dict:
        return state is None
    return MARSHALLED.issuperset(map(type, state.values()))


def unchanged_objects(digests: Mapping[int, bytes | None]) -> dict[int, Any]:
    """Return by key the notebook's object, or None if it cannot stand for the worker's copy."""
    own = {key: obj for key in digests if (obj := find_sent(key)) is not None}
    keys = {id(obj): key for key, obj in own.items()}
    by_table: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for key, obj in own.items():
        by_table[serial_of(key)][id(obj)] = key

    # An object that several payloads brought has several keys. Its holder's table knows which.
    nearest: dict[int, int] = {}
    digester = StateDigester(lambda obj: nearest.get(id(obj)) or keys.get(id(obj)))
    changed = set()
    for key, obj in own.items():
        nearest = by_table[serial_of(key)]
        if digests[key] is None or digester.digest(obj) != digests[key]:
            changed.add(id(obj))
    if changed:
        changed = _with_dependents(changed, digester.parts, own.values())
    return dict.fromkeys(digests) | {key: obj for key, obj in own.items() if id(obj) not in changed}


def _with_dependents(
    changed: set[int], parts: dict[int, list[int]], own: Iterable[Any]
) -> set[int]:
    """Add the ids of all that holds a copy, and of all that a copy's `__setstate__` could alter."""
    links: defaultdict[int, list[int]] = defaultdict(list)
    for holder, held in parts.items():
        for part in held:
            links[part].append(holder)
    with_setter = {
        id(obj) for obj in own if type(getattr(type(obj), "__setstate__", None)) is FunctionType
    }
    while True:
        changed = _reachable(changed, links)
        exposed = _reachable(changed & with_setter, parts)
        if exposed <= changed:
            return changed
        changed |= exposed


def _reachable(start: set[int], links: Mapping[int, list[int]]) -> set[int]:
    found, queue = set(start), list(start)
    for here in queue:
        for there in links.get(here, ()):
            if there not in found:
                found.add(there)
                queue.append(there)
    return found


def _own_or_new(key: int, make: Any, *args: Any) -> Any:
    unpacker = current_unpacker.get()
    if (own := unpacker.unchanged.get(key)) is None:
        return make(*args)
    unpacker.rebuilt["own", id(own)] = True
    return own


def _own_or_new_flat(key: int, kind: Any, state: dict[str, Any] | None) -> Any:
    if key in (unchanged := current_unpacker.get().unchanged):
        if unchanged[key] is not None:
            return unchanged[key]
    elif type(own := find_sent(key)) is kind:
        own_state = own.__reduce_ex__(5)[2:3] or (None,)
        # Equality alone would take 1.0 for 1.
        if _is_flat(own_state[0]) and marshal.dumps(own_state[0], 2) == marshal.dumps(state, 2):
            return own
    made = kind.__new__(kind)
    if state is not None:
        _fill(made, state)
    return made


def _fill_if_new(obj: Any, state: Any) -> None:
    if ("own", id(obj)) not in current_unpacker.get().rebuilt:
        _fill(obj, state)


def _fill(obj: Any, state: Any) -> None:
    """Give a new object its state as pickle would."""
    if (set_state := getattr(obj, "__setstate__", None)) is not None:
        set_state(state)
        return
    state, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, None)
    for name, value in (state or {}).items():
        obj.__dict__[sys.intern(name) if type(name) is str else name] = value
    for name, value in (slots or {}).items():
        setattr(obj, name, value)
