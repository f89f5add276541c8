"""This module compares two pickles of one value, part by part, without running any of its code.

Loading a pickle would call the constructors that it names. Here each call is only written down, as
a `Built`, so the result is an inert picture of the value that can be walked beside another.
"""

import io
import itertools
import pickle
import time
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, Protocol

from .type_checks import ATOMS

ABSENT: Any = object()


class Built:
    """This stands for an object that a pickle would build, and holds what it would be given."""

    #: This is the class or function that the pickle calls, or else its name.
    maker: Any = None
    args: list[Any]
    items: list[Any]
    entries: dict[Any, Any]
    state: Any = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = object.__new__(cls)
        self.args, self.items, self.entries = [*args, *kwargs.values()], [], {}
        return self

    def __call__(self, *args: Any) -> Any:
        return Built(self, *args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, item: Any) -> None:
        self.items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        self.items.extend(items)

    @property
    def kind(self) -> type | None:
        """The object's class, if it is called itself or is given first to a function."""
        first = self.args[0] if self.args and isinstance(self.args[0], type) else None
        makers = self.maker, getattr(first, "maker", None)
        return next((maker for maker in makers if isinstance(maker, type)), None)

    def split_state(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the parts of the state that have no names, and those that have.

        The state is a dict of attributes, a pair of them if the class has slots, or for a compiled
        class a tuple that may end in one.
        """
        parts = list(self.state) if type(self.state) is tuple else [self.state]
        named: dict[str, Any] = {}
        while parts and (parts[-1] is None or _is_by_name(parts[-1], apart_from=named)):
            named |= parts.pop() or {}
        return parts, named


def _is_by_name(part: Any, apart_from: dict[str, Any]) -> bool:
    return type(part) is dict and all(type(key) is str and key not in apart_from for key in part)


def by_id(number: int) -> Any:
    """Stand in a pickle for the object with this id. Only `picture_of` can load such a pickle."""
    raise NotImplementedError


class _PictureLoader(pickle.Unpickler):
    def __init__(self, data: bytes, buffers: Iterable[bytes], objects: Mapping[int, Any]) -> None:
        super().__init__(io.BytesIO(data), buffers=buffers)
        self._objects = objects

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, by_id.__name__):
            objects = self._objects
            return lambda number: _class_for(objects[number])
        return _class_for(f"{module}.{name}")


def _class_for(maker: Any) -> type:
    return type("Built", (Built,), {"maker": staticmethod(maker)})


def picture_of(data: bytes, buffers: Iterable[bytes], objects: Mapping[int, Any]) -> Any:
    """Return a pickle's picture. ``objects`` are those that it refers to with `by_id`."""
    return _PictureLoader(data, buffers, objects).load()


class Rules(Protocol):
    """These rules say which differences between two pictures do not count."""

    def is_library(self, kind: type | None) -> bool:
        """Return whether a class is a library's, and not the user's own."""

    def is_cache(self, kind: type | None, name: str, old: Any, new: Any) -> bool:
        """Return whether reading an object may change this attribute. Either may be `ABSENT`."""

    def is_cache_class(self, kind: type | None) -> bool:
        """Return whether the objects of this class are caches, when a library holds them."""

    def is_order_flag(self, name: str) -> bool:
        """Return whether an attribute says that an object has put its arrays in order."""


#: These are an old part, a new part, and whether they are behind a library's private attribute.
_Pair = tuple[Any, Any, bool]


class Comparison:
    """This compares two pictures under some rules. The ``temporary`` addresses do not count."""

    def __init__(self, rules: Rules, temporary: Container[int]) -> None:
        self._rules, self._temporary = rules, temporary
        #: Whether an object has put its arrays in order, which leaves its value as it was.
        self.reordered = False
        #: Whether a part was passed over because it is a cache.
        self.met_cache = False

    def differ(self, old: Any, new: Any, deadline: float) -> bool:
        """Return whether a difference that counts was found in time."""
        stack: list[Iterator[_Pair]] = [iter([(old, new, False)])]
        seen: set[tuple[int, int]] = set()
        compared = []  # This keeps temporary parts alive, so that their ids are not used again.
        while stack and time.perf_counter() < deadline:
            if (pair := next(stack[-1], None)) is None:
                stack.pop()
                continue
            old, new, internal = pair
            if isinstance(old, type) and isinstance(new, type):
                if not _same_maker(old, new):
                    return True
            elif type(old) is not type(new) and not _both_built(old, new):
                return True
            elif type(new) is int and new in self._temporary:
                self.met_cache = True
            elif not isinstance(old, (Built, list, tuple, dict, set, frozenset)):
                if old != new and not (old != old and new != new):  # NaN differs from itself.
                    return True
            elif not isinstance(old, Built) and len(old) != len(new):
                return True
            elif (id(old), id(new)) not in seen and not _plainly_equal(old, new):
                seen.add((id(old), id(new)))
                compared.append(pair)
                members = zip(_members(old), _members(new), itertools.repeat(internal))
                stack.append(self._parts(*pair) if isinstance(old, Built) else members)
        return False

    def _parts(self, old: Built, new: Built, internal: bool) -> Iterator[_Pair]:
        """Yield the parts of two objects that count."""
        rules, kind = self._rules, old.kind
        library = rules.is_library(kind)
        yield type(old), type(new), internal
        if internal and rules.is_cache_class(kind):
            self.met_cache = True
            return
        yield old.args, new.args, internal
        yield old.items, new.items, internal
        yield old.entries, new.entries, internal
        (unnamed, before), (unnamed_now, after) = old.split_state(), new.split_state()
        if library and any(isinstance(part, Built) for part in unnamed):
            # A compiled structure, such as a search tree, counts the queries that it has answered.
            unnamed, unnamed_now = _without_counts(unnamed), _without_counts(unnamed_now)
        yield unnamed, unnamed_now, internal

        flags = [n for n, now in after.items() if now is True and rules.is_order_flag(n)]
        reordered = library and any(before.get(name) is not True for name in flags)
        self.reordered |= reordered
        if reordered and any(before.get(name) is False for name in flags):
            return  # It knew that it was out of order, and may have merged repeated entries too.
        for name in before | after:
            was, now = before.get(name, ABSENT), after.get(name, ABSENT)
            if rules.is_cache(kind, name, was, now) or (internal and library and was is ABSENT):
                self.met_cache = True
                continue
            if reordered:
                was, now = _in_any_order(was), _in_any_order(now)
            yield was, now, internal or (library and name.startswith("_"))


def _both_built(old: Any, new: Any) -> bool:
    return isinstance(old, Built) and isinstance(new, Built)


def _same_maker(old: Any, new: Any) -> bool:
    return old.maker is new.maker or (type(old.maker) is str and old.maker == new.maker)


def _plainly_equal(old: Any, new: Any) -> bool:
    """Compare containers at C's speed. Those that hold a `Built` are never equal in this way."""
    try:
        return bool(old == new) and (type(old) is not dict or list(old) == list(new))
    except RecursionError:
        return False


def _members(container: Any) -> Iterable[Any]:
    if isinstance(container, dict):
        return itertools.chain.from_iterable(container.items())
    if isinstance(container, (set, frozenset)):
        # The other members have no order in which they could be paired.
        plain = sorted(repr(member) for member in container if type(member) in ATOMS)
        return [plain]
    return () if isinstance(container, Built) else container


def _without_counts(parts: list[Any]) -> list[Any]:
    return [part for part in parts if type(part) is not int]


def _in_any_order(part: Any) -> Any:
    """Return an array's picture as its sorted bytes, and any other part as it is."""
    is_array = isinstance(part, Built) and part.args and type(part.args[0]) is bytes
    return sorted(part.args[0]) if is_array else part
