"""This module lets a worker reseed a generator only for the items that use it.

With a seed, every generator in a variable starts a new stream for each item. A list with a generator
for each of N items would thus be reseeded N times N times. So beyond the first few, a generator
arrives as an instance of a subclass whose methods first start the current item's stream. The numbers
are the same either way. Torch's generators cannot do this, as torch calls none of their methods.
"""

import functools
import random
from collections.abc import Callable
from typing import Any

from nbpar.transfer.objects.type_checks import loaded_classes
from . import rng
from .base import BasePickler, Reducer

#: This many of a pickle's generators arrive as they are.
_FEW = 16
#: These special methods read a generator's state, as its public ones do.
_SPECIAL = {"__getstate__", "__setstate__", "_bit_generator"}


class Turn:
    """This says which item is running. Its ``number`` also tells apart two tries of one item."""

    def __init__(self) -> None:
        self.index = self.number = 0
        #: These generators have been used in this turn.
        self.used: list[Any] = []

    def begin(self, index: int) -> None:
        self.index, self.number = index, self.number + 1
        self.used.clear()


class _Follower:
    """This is the state that each subclass adds to its generator."""

    turn: Turn | None = None
    stream, seeded_for = 0, -1


def can_wait(kind: type) -> bool:
    return kind in (random.Random, *loaded_classes("numpy.random", "Generator", "RandomState"))


def reduce_generator(
    is_reseeded: Callable[[Any], bool], pickler: BasePickler, generator: Any
) -> Any:
    usual = rng.reduce_generator(pickler, generator)
    if usual is not NotImplemented or len(pickler.generators) <= _FEW or not is_reseeded(generator):
        return usual
    bits = () if type(generator) is random.Random else (rng.bit_generator_of(generator),)
    return _rebuild, (type(generator), *bits)


def reduce_method(usual: Reducer, pickler: BasePickler, method: Any) -> Any:
    """Send a generator's bound method by its name, so that it arrives as the subclass's."""
    is_own = can_wait(kind := type(method.__self__)) and hasattr(kind, method.__name__)
    return (getattr, (method.__self__, method.__name__)) if is_own else usual(pickler, method)


def follow(generator: Any, stream: int, turn: Turn) -> bool:
    """Have a generator reseed itself when it is first used in a turn. Return whether it can."""
    if isinstance(generator, _Follower):
        generator.stream, generator.turn = stream, turn
    return isinstance(generator, _Follower)


def _rebuild(kind: type, *bits: Any) -> Any:
    return _subclass(kind)(*bits)


def _catching_up(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(generator: _Follower, *args: Any, **kwargs: Any) -> Any:
        if (turn := generator.turn) and generator.seeded_for != turn.number:
            generator.seeded_for = turn.number
            rng.reseed(generator, generator.stream, turn.index)
            turn.used.append(generator)
        return method(generator, *args, **kwargs)

    return call


@functools.cache
def _subclass(kind: Any) -> type:
    members: dict[str, Any] = {}
    for name in dir(kind):
        member = getattr(kind, name)
        if (name.startswith("_") and name not in _SPECIAL) or member is getattr(object, name, None):
            continue
        if callable(member):
            members[name] = _catching_up(member)
        elif hasattr(member, "__get__"):
            members[name] = property(_catching_up(member.__get__))

    def reduce(generator: Any) -> Any:
        make, *rest = kind.__reduce__(generator)
        return kind if make is type(generator) else make, *rest

    members["__reduce__"] = _catching_up(reduce)  # A copy is an ordinary generator.
    return type(kind.__name__, (kind, _Follower), members)
