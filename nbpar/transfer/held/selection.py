"""This module chooses, while a run's definitions are pickled, which values its workers may hold."""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from nbpar.adapters import numba_internals
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers import wrappers
from nbpar.transfer.reducers.base import Reducer
from . import compiled
from .offers import OFFERS
from .plain import HeldContainer, entangled


class PickleAgain(Exception):
    """A value was taken to be separate from the others, and has turned out not to be."""


class HeldSelection:
    """This serves one run. ``digest_of`` gives a function's digest, and the globals that it reads."""

    def __init__(self, digest_of: Callable[[Any], tuple[str | None, set[str]]]) -> None:
        self._digest_of = digest_of
        #: Each is a compiled function with the globals that it reads. The run has all of the codes.
        self._compiled: list[tuple[Any, set[str]]] = []
        self._codes: list[CodeType] = []
        #: By a value's id, this has its stand-in, or None if it is sent in the usual way.
        self._containers: dict[int, HeldContainer | None] = {}

    def containers(self) -> list[HeldContainer]:
        return list(filter(None, self._containers.values()))

    def leave_out(self, value: Any) -> None:
        """Note an argument, which the task's own pickle has in full."""
        self._containers[id(value)] = None

    def stand_in(self, pickler: Pickler, value: Any) -> Any:
        """Return what to pickle as a variable's value."""
        if id(value) not in self._containers and (new := HeldContainer.of(value)):
            self._containers[id(value)] = new
        if (held := self._containers.get(id(value))) is None:
            return value
        if held.offer not in pickler.notes:
            pickler.notes[held.offer] = True
            pickler.keep.append(held.offer)
            pickler.sizes[pickler.label] += held.offer.nbytes
        return held

    def require_separate(self, pickler: Pickler) -> None:
        """At the end of a pickle, raise `PickleAgain` if it has a part of a held container."""
        if (held := self.containers()) and (found := entangled(held, set(pickler.memo.copy()))):
            for each in found:
                self.leave_out(each.value)
            raise PickleAgain

    def retire_exposed(self) -> None:
        """Keep later runs from using a function if this run's code assigns a global that it reads.

        The code could put the old value back, and the function would keep the other one unnoticed.
        """
        for wrapper, reads in self._compiled:
            if any(reads & compiled.assigned_by(code) for code in self._codes):
                OFFERS.compiled.pop(wrapper, None)

    def _reduce_code(self, usual: Reducer, pickler: Pickler, code: CodeType) -> Any:
        self._codes.append(code)
        return usual(pickler, code)

    def reducer_for(self, kind: type, usual: Reducer) -> Reducer:
        if kind is CodeType:
            return functools.partial(self._reduce_code, usual)
        # numba keeps its own record of the functions that a process has compiled.
        if not wrappers.is_compiled_function(kind) or numba_internals.is_dispatcher(kind):
            return usual

        def reduce(pickler: Pickler, wrapper: Any) -> Any:
            can_be_held = wrappers.wrapped_by(wrapper) and not wrappers.recipe_of(pickler, wrapper)
            digest, reads = self._digest_of(wrapper) if can_be_held else (None, set[str]())
            if not digest:
                return usual(pickler, wrapper)
            written = compiled.only_written_by(wrapper)
            self._compiled.append((wrapper, reads.difference(written)))
            return compiled.with_key(wrapper, usual(pickler, wrapper), digest, written)

        return reduce
