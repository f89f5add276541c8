"""This module finds parts of a variable's value, at a cost that is small beside pickling it.

It looks a few levels into containers and the user's own objects. The members of a long container
are usually alike, so it reads them all only if a sample has what is wanted.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Container
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from .members import attributes_of
from .type_checks import ATOMS, loaded_classes

#: A container is sampled from this many members on, and its sample has this many.
_LONG, _SAMPLE = 64, 8
#: A container that is longer than this is not searched beyond its sample.
_TOO_LONG = 100_000
_LEAVES = ATOMS | {FunctionType, ModuleType}
_NEVER_WANTED = _LEAVES - {str}


class Attribute(NamedTuple):
    """This is a step to an attribute. Any other step is a dict's key or a position."""

    name: str


#: A find is the steps to a part, and the part.
Find = tuple[tuple[Any, ...], Any]


class Search:
    """This finds the parts that are ``wanted``. It enters the objects of classes that it may.

    It leaves out the objects whose ids are ``passed_over``.
    """

    def __init__(
        self,
        wanted: Callable[[Any], object],
        may_enter: Callable[[type], bool],
        passed_over: Container[int] = (),
    ) -> None:
        self._wanted, self._may_enter, self._passed_over = wanted, may_enter, passed_over
        self._entered: set[int] = set()

    def find(self, value: Any, depth: int = 4) -> list[Find]:
        if id(value) in self._passed_over:
            return []
        if self._wanted(value):
            return [((), value)]
        if type(value) in _LEAVES or not depth or id(value) in self._entered:
            return []
        self._entered.add(id(value))
        steps, parts = self._parts(value)
        pairs = zip(steps, parts, strict=False)
        if len(parts) < _LONG:
            return self._find_in(pairs, depth)
        found = self._find_in(itertools.islice(pairs, _SAMPLE), depth)
        return found + self._find_in(pairs, depth) if found and len(parts) <= _TOO_LONG else found

    def _find_in(self, pairs: Any, depth: int) -> list[Find]:
        return [
            ((step, *steps), found)
            for step, part in pairs
            if type(part) not in _NEVER_WANTED
            for steps, found in self.find(part, depth - 1)
        ]

    def _parts(self, value: Any) -> tuple[Any, Collection[Any]]:
        kind = type(value)
        if issubclass(kind, dict):
            return dict.keys(value), dict.values(value)
        if kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            return itertools.count(), value
        if kind is functools.partial:
            named = {"args": value.args, "keywords": value.keywords}
        elif issubclass(kind, type):
            own = vars(value) if value.__module__ == "__main__" else {}
            named = {name: part for name, part in own.items() if name[0] != "_"}
        elif self._may_enter(kind):
            named = attributes_of(value)
        else:
            is_plain = kind in (SimpleNamespace, *loaded_classes("argparse", "Namespace"))
            named = vars(value) if is_plain else {}
        return map(Attribute, named), named.values()
