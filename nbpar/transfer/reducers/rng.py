"""This module finds the random generators in a pickle, and gives each a stream of its own."""

import pickle
import random
import sys
from collections.abc import Sequence
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.code import library_objects
from nbpar.transfer.objects.type_checks import loaded_classes
from .base import BasePickler

LIBRARIES = ("random", "numpy.random", "torch")


def is_generator(kind: type) -> bool:
    in_numpy = loaded_classes("numpy.random", "Generator", "RandomState")
    return issubclass(kind, (random.Random, *in_numpy, *loaded_classes("torch", "Generator")))


def global_generator(library: str) -> Any:
    __import__(library)
    if library == "random":
        return vars(random)["_inst"]
    if library == "torch":
        return sys.modules["torch"].default_generator
    return sys.modules["numpy.random"].mtrand._rand


def unseed(library: str) -> None:
    """Start a library's global generator again from the system's entropy."""
    if library == "torch":
        sys.modules["torch"].seed()
    else:
        global_generator(library).__init__()


def reduce_generator(pickler: BasePickler, generator: Any) -> Any:
    # `from random import random` holds the global generator, which a copy would cut off.
    for library in LIBRARIES:
        if library in sys.modules and generator is global_generator(library):
            return global_generator, (library,)
    if isinstance(generator, random.SystemRandom):
        return type(generator), ()
    pickler.generators.append((pickler.label, generator))
    return library_objects.find_anywhere(generator) or NotImplemented


def is_librarys(generator: Any) -> bool:
    """Return whether a generator is a library's global, which that library's objects share."""
    return library_objects.find_anywhere(generator) is not None


def is_numpys(generator: Any) -> bool:
    return isinstance(generator, tuple(loaded_classes("numpy.random", "Generator", "RandomState")))


def bit_generator_of(generator: Any) -> Any:
    return getattr(generator, "bit_generator", None) or generator._bit_generator


def seed_sequence_of(generator: Any) -> Any:
    bits = bit_generator_of(generator)
    return bits.seed_seq if hasattr(bits, "seed_seq") else bits._seed_seq


def draw(generator: Any) -> float:
    """Draw one number, and return it."""
    if not hasattr(generator, "manual_seed"):
        return float(generator.random())
    torch, device = sys.modules["torch"], generator.device
    return float(torch.randint(1 << 53, (), device=device, generator=generator))


def reseed(generator: Any, stream: int, index: int) -> None:
    """Start stream number ``index`` of the family ``stream``; both are below 2**64."""
    if isinstance(generator, random.Random):
        generator.seed(stream << 64 | index)
    elif hasattr(generator, "manual_seed"):
        # Only the low 32 bits count, so add: a hash would collide within 100,000 items.
        generator.manual_seed((stream + index) % (1 << 63))
    else:
        words = [*divmod(stream, 1 << 32), *divmod(index, 1 << 32)]
        bits = bit_generator_of(generator)
        if hasattr(generator, "seed") and type(bits).__name__ == "MT19937":
            generator.seed(words)
        else:
            bits.__init__(words)  # This also renews what `spawn` draws on.


def state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return bytes(generator.get_state().tolist())
    if hasattr(generator, "bit_generator"):
        return pickle.dumps(generator.bit_generator.state)
    return pickle.dumps(generator.get_state(legacy=False))


def digest_of(generator: Any) -> bytes:
    """Return bytes that are the same in any process for generators that are in the same state."""
    state = state_of(generator)
    return state if isinstance(state, bytes) else pickle.dumps(state, 4)


def progress_of(generator: Any) -> object:
    """Return a value that changes when the generator is drawn from, or spawns others."""
    sequence = seed_sequence_of(generator) if is_numpys(generator) else None
    return state_of(generator), getattr(sequence, "n_children_spawned", 0)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "manual_seed"):
        torch = sys.modules["torch"]
        generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = pickle.loads(state)
    else:
        generator.set_state(pickle.loads(state))


class RepeatedGenerators:
    """This is a check that warns when several items or calls each get a copy of one generator."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, range]] = {}
        self._warned = False

    def note(self, found: Sequence[tuple[str, Any]], items: range) -> None:
        for label, generator in () if self._warned else found:
            if is_librarys(generator):
                continue
            _, earlier = self._seen.get(id(generator), (None, items))
            if earlier.stop <= items.start or items.stop <= earlier.start:
                self._warned = True
                name = f"`{label}`" if label.isidentifier() else "A random generator"
                warn(
                    f"{name} is copied for several items or calls, so they can draw the same numbers. "
                    "Give each its own, as with rng.spawn(n), or a seed."
                )
                return
            if len(self._seen) < 1000:
                self._seen[id(generator)] = generator, earlier
