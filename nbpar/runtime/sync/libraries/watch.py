"""A watch tells whether any of some objects has changed. It is quick enough for every run."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Sized
from typing import Any

from .paths import SEQUENCES, is_a, members


class Watch:
    """This holds the members of some containers, and later compares them by identity."""

    def __init__(self) -> None:
        self._containers: list[Iterable[Any]] = []
        self._readers: list[Callable[[], Iterable[Any]]] = []
        self._sized: list[Sized] = []
        self._before: tuple[list[int], list[Any]] = [], []

    def add_members(self, obj: Any) -> None:
        has_dict = type(obj).__dictoffset__ and not hasattr(type(obj), "__slots__")
        if is_a(obj, dict):
            self._sized.append(dict.keys(obj))
            self._containers.append(dict.values(obj))
        elif is_a(obj, *SEQUENCES):
            self._sized.append(obj)
            self._containers.append(obj)
        elif has_dict and members(obj) and not is_a(obj, threading.local):
            self.add_members(object.__getattribute__(obj, "__dict__"))
        else:
            self.add_reader(lambda: members(obj).values())

    def add_reader(self, read: Callable[[], Iterable[Any]]) -> None:
        self._readers.append(read)

    def add_size(self, sized: Sized) -> None:
        self._sized.append(sized)

    def _now(self) -> tuple[list[int], list[Any]]:
        parts = itertools.chain(self._containers, [read() for read in self._readers])
        return list(map(len, self._sized)), list(itertools.chain.from_iterable(parts))

    def start(self) -> None:
        self._before = self._now()

    def has_changed(self, *, only_values: bool = False) -> bool:
        """With ``only_values``, what was added with `add_size` alone does not count."""
        (sizes, values), (old_sizes, old_values) = self._now(), self._before
        if (sizes != old_sizes and not only_values) or len(values) != len(old_values):
            return True
        return not all(map(operator.is_, values, old_values))
