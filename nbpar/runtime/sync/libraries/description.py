"""This module describes a library's variables as plain data, which another process can compare.

A description holds no values, only labels and numbers. Most values are the same in every process,
so a worker asks, by number, for just those whose labels differ from its own.
"""

import re
import weakref
import zlib
from collections import Counter
from collections.abc import Iterable
from contextvars import ContextVar
from types import BuiltinFunctionType, CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

from nbpar.transfer.objects.type_checks import ATOMS
from nbpar.transfer.reducers import rng
from . import known
from .paths import SEQUENCES, WRAPPERS, Path, is_a, members
from .reach import Reach
from .verbs import Verb, words_in
from .watch import Watch

#: A description goes this many levels down. It enters no container with more entries than this,
#: and no further container once it has this many values.
_DEPTH, _MOST_ENTRIES, _MOST_VALUES = 5, 2000, 10_000
_APPENDING = {"add", "append", "extend", "insert"}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]+")
_WEAK = weakref.WeakKeyDictionary, weakref.WeakValueDictionary, weakref.WeakSet, weakref.ref
#: A variable with one of these words in its name belongs to one process.
_PROCESS_WORDS = {"pid", "lock", "mutex", "fd", "counter", "executor", "pool"}


class Node(NamedTuple):
    """This describes one value. Only a container or an instance has parts."""

    number: int
    label: str
    #: These are the members by the labels of their keys, or the elements in order.
    parts: "dict[str, Node] | list[Node] | None" = None
    #: If one of these attributes of an instance differs, it is another instance altogether.
    identity: tuple[tuple[str, str], ...] = ()
    #: Whether a worker must drop the parts that only it has. If not, its own imports added them.
    exact: bool = False
    #: If the value was described before, this is the number that it had then.
    same_as: int | None = None


def kind_label(value: object) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def label(value: Any, depth: int = 2) -> str:
    """Return a text that is the same for equal values in different processes."""
    kind = type(value)
    if kind in (str, bytes) and len(value) > 200:
        return f"{len(value)}:{zlib.crc32(value if kind is bytes else ascii(value).encode())}"
    if kind is int:
        return hex(value)
    if kind in ATOMS:
        return repr(value)
    if is_a(value, ModuleType):
        return f"module {members(value).get('__name__')}"
    if is_a(value, type):
        return f"class {value.__module__}.{value.__qualname__}"
    if kind is FunctionType:  # A wrapper may have taken the name of what it wraps.
        return f"def {value.__globals__.get('__name__')}.{value.__code__.co_name}"
    if kind is BuiltinFunctionType:
        return f"{label(value.__self__, 0)}.{value.__name__}"
    if kind in WRAPPERS:
        inner = (value.fget, value.fset) if kind is property else getattr(value, WRAPPERS[kind])
        return f"{kind.__name__} {label(inner, depth)}"
    if is_a(value, tuple, frozenset, dict, *SEQUENCES):
        if not depth or len(value) > _MOST_ENTRIES:
            return f"{kind_label(value)} of {len(value)}"
        parts = members(value).items() if is_a(value, dict) else value
        labels = [label(part, depth - 1) for part in list(parts)]
        ordered = sorted(labels) if is_a(value, set, frozenset, dict) else labels
        return label(f"{kind_label(value)}({', '.join(ordered)})")
    if _is_value(value):
        try:
            return label(_ADDRESS.sub("", f"{kind_label(value)} {value!r}"))
        except Exception:
            return kind_label(value)
    return kind_label(value)


def labelled(keys: Iterable[Any]) -> dict[str, Any]:
    """Return a dict's keys by their labels. Keys with equal labels are numbered in their order."""
    found, seen = {}, Counter[str]()
    for key in keys:
        seen[text := label(key)] += 1
        found[text if seen[text] == 1 else f"{text} #{seen[text]}"] = key
    return found


def _is_value(obj: object) -> bool:
    """Return whether an object stands for a value, as a path, a date, a dtype or an array does."""
    kind: Any = type(obj)
    if kind.__hash__ is None:
        return not kind.__dictoffset__ and not hasattr(kind, "__slots__")
    return kind.__hash__ is not object.__hash__ and not is_a(obj, *_WEAK)


def is_left_out(name: object, value: object) -> bool:
    """Return whether an attribute is a cache or belongs to one process, and so is no setting."""
    words = words_in(str(name))
    is_cache = "cache" in words and type(value) not in ATOMS and not _is_value(value)
    return (
        is_cache or bool(words & _PROCESS_WORDS and str(name)[:1] == "_") or str(name)[-2:] == "__"
    )


class Describer:
    """This describes values, and keeps each with its key so that a worker can ask for it.

    Of an instance inside another value, it describes only the attributes that the setter's code,
    its ``reach``, can change.
    """

    def __init__(self, verb: Verb, reach: Reach | None) -> None:
        self.values: list[tuple[Any, Any]] = []
        self.watch = Watch()
        is_named = reach and "setattr" not in reach.names
        self._names = reach.names if reach and is_named else None
        self._stored, self._verb = reach.stored if reach else (), verb
        self._appends = verb is Verb.ADDS or bool(reach and reach.names & _APPENDING)
        self._entered: dict[int, int] = {}
        self._changing: set[int] = set()

    def expect_to_change(self, obj: Any) -> None:
        """Have an object described by its attributes, even if it has a hash, as a proxy does."""
        self._changing.add(id(obj))

    def describe(self, key: Any, value: Any, depth: int = _DEPTH, *, whole: bool = False) -> Node:
        """With ``whole``, all the attributes of an instance are described."""
        number = len(self.values)
        self.values.append((key, value))
        if id(value) in self._entered:
            return Node(number, kind_label(value), same_as=self._entered[id(value)])
        if type(value) in ATOMS or not self._may_enter(value, depth):
            return Node(number, label(value))
        self._entered[id(value)] = number
        self.watch.add_members(value)
        exact = (type(key) is str and key in self._stored) or self._verb is Verb.REMOVES
        if is_a(value, *SEQUENCES):
            elements = [self.describe(None, element, depth - 1) for element in list(value)]
            return Node(number, kind_label(value), elements, (), exact or not self._appends)
        held, identity = dict(members(value)), []
        if not is_a(value, dict):
            exact, held = False, {n: v for n, v in held.items() if not is_left_out(n, v)}
            if self._names is not None and not whole:
                public = {n: v for n, v in held.items() if type(v) in ATOMS and n[:1] != "_"}
                identity = [(n, label(v)) for n, v in public.items() if n not in self._stored]
                held = {n: v for n, v in held.items() if n in self._names or n == "value"}
        parts = {text: self.describe(k, held[k], depth - 1) for text, k in labelled(held).items()}
        return Node(number, kind_label(value), parts, tuple(identity), exact)

    def _may_enter(self, value: Any, depth: int) -> bool:
        if not depth or len(self.values) > _MOST_VALUES:
            return False
        if known.is_left_alone(Path(""), value):
            return False
        if is_a(value, dict, *SEQUENCES):
            self.watch.add_size(value)
            return len(value) <= _MOST_ENTRIES
        leaves = type, ModuleType, FunctionType, BuiltinFunctionType, tuple, frozenset, *_WEAK
        if is_a(value, *leaves, *WRAPPERS) or rng.is_generator(type(value)):
            return False
        is_changing = id(value) in self._changing or is_a(value, ContextVar, CellType)
        return is_changing or not _is_value(value)
