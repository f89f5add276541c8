"""An outline lists the public constants near a definition, such as the defaults of its fields.

Two definitions that one statement made from the same values have the same outline.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from .members import attributes_of, closure_of, entries_of
from .type_checks import ATOMS, is_code

_DEPTH, _MOST, _WIDTH = 4, 3000, 200
#: Attributes with such names are private, or count what a process has made so far.
_UNSTABLE = re.compile(
    r"^_(?!_)|^_\w+__\w+[^_]$|count|order|hash|(^|_)u?u?id$|cache|lineno|^__doc__"
)
_ADDRESS = re.compile(r"(0x)?[0-9a-f]{8,}")


def outline(definition: Any) -> dict[str, str]:
    """Return the text of each constant, by the path that leads to it."""
    found: dict[str, str] = {}
    level = list(
        _parts_of_class(definition) if isinstance(definition, type) else _parts(definition)
    )
    for _ in range(_DEPTH):
        below: list[tuple[str, Any]] = []
        for path, value in level[:_MOST]:
            if type(value) is str:
                found[path] = _ADDRESS.sub("", repr(value[:_WIDTH]))
            elif type(value) in ATOMS and value is not None:
                found[path] = repr(value)[:_WIDTH]
            elif isinstance(type(value), type) and issubclass(type(value), type):
                found[path] = value.__name__
            elif not is_code(value):
                if type(value) is tuple:
                    found[path] = f"a tuple of {len(value)}"
                below += [(path + step, part) for step, part in _parts(value)]
        level = below
    return found


def first_difference(sent: dict[str, str], made: dict[str, str]) -> str | None:
    """Return a path that two outlines disagree on. One that either lacks may be a cache."""
    return next((path for path, text in sent.items() if made.get(path, text) != text), None)


def _parts(obj: Any) -> Iterator[tuple[str, Any]]:
    for key, value in itertools.islice(entries_of(obj), _WIDTH):
        if type(key) in (str, int):
            yield f"[{key!r}]", value
    named = closure_of(obj) if type(obj) is FunctionType else attributes_of(obj)
    if not type(obj).__dictoffset__:
        named |= _held_in_c(obj)
    yield from ((f".{n}", v) for n, v in named.items() if not _UNSTABLE.search(str(n)))


def _parts_of_class(kind: type) -> Iterator[tuple[str, Any]]:
    named = {**vars(kind), **_held_in_c(kind)}
    yield from ((f".{n}", v) for n, v in named.items() if not _UNSTABLE.search(n))
    for name, annotation in named.get("__annotations__", {}).items():
        for at, extra in enumerate(getattr(annotation, "__metadata__", ())):
            yield f".__annotations__[{name!r}].__metadata__[{at}]", extra


def _held_in_c(obj: Any) -> dict[str, Any]:
    """Return what a C type shows of an instance. For a class, that type is its metaclass."""
    found = {}
    shown: Any = MemberDescriptorType, *([GetSetDescriptorType] if isinstance(obj, type) else [])
    for base in type(obj).__mro__:
        for name, member in vars(base).items() if base.__module__ != "builtins" else ():
            if isinstance(member, shown):
                with contextlib.suppress(Exception):
                    found[name] = member.__get__(obj)
    return found
