"""This module starts one generator's stream for an item, and tells whether the item drew from it.

Copying a Mersenne Twister's state takes 15 to 100 µs. So for those generators a stream is started, its
first number is noted, and it is started again. If the next number after the item is that one, the item
drew nothing. These streams leave no trace of a seed, so a seed that the item sets can be seen.
"""

import functools
import hashlib
import random
import sys
from typing import Any

from nbpar.transfer.objects.type_checks import loaded_classes
from nbpar.transfer.reducers import rng
from . import seed_traces

#: This bit makes a key for `random` too long to be taken for a seed of the user's.
_LONG_KEY = 1 << 64 * seed_traces.LONGEST_KEY


class Stream:
    """This is a family of streams, one for each index, for any kind of generator."""

    def __init__(self, generator: Any, seed: int) -> None:
        self._generator, self._seed = generator, seed
        self._expected: object = None

    def start(self, index: int) -> None:
        rng.reseed(self._generator, self._seed, index)

    def watch(self, index: int) -> None:
        """Start a stream in such a way that `was_used` can be asked, once."""
        self.start(index)
        self._expected = self._read()

    def was_used(self) -> bool:
        return self._read() != self._expected

    def has_own_seed(self) -> bool:
        """Return whether the user's code is known to have seeded the generator since `start`."""
        return False

    def _read(self) -> object:
        return rng.progress_of(self._generator)


class _TwisterStream(Stream):
    def watch(self, index: int) -> None:
        super().watch(index)
        self.start(index)

    def has_own_seed(self) -> bool:
        return seed_traces.is_seeded(self._generator) is True

    def _read(self) -> object:
        return rng.draw(self._generator)


class _PythonStream(_TwisterStream):
    def start(self, index: int) -> None:
        self._key = _LONG_KEY | self._seed << 64 | index
        self._generator.seed(self._key)

    def has_own_seed(self) -> bool:
        return seed_traces.was_seeded_since(self._generator, random.Random(self._key))


class _NumpyStream(_TwisterStream):
    def __init__(self, generator: Any, seed: int) -> None:
        super().__init__(generator, seed)
        generator.__init__()  # This removes the trace of an earlier seed.

    def start(self, index: int) -> None:
        self._generator.set_state(_numpy_state(self._seed, index))


@functools.lru_cache(maxsize=1)
def _numpy_state(seed: int, index: int) -> dict[str, Any]:
    key = hashlib.shake_128((seed << 64 | index).to_bytes(16, "little"))
    words = seed_traces.BLOCK.unpack(key.digest(seed_traces.BLOCK.size))
    return {"bit_generator": "MT19937", "state": {"key": words, "pos": 0}}


class _TorchStream(_TwisterStream):
    """This is for torch's global generator, and with it those of the GPUs."""

    def __init__(self, generator: Any, seed: int) -> None:
        super().__init__(generator, seed)
        self._torch = torch = sys.modules["torch"]
        self._has_mps = torch.backends.mps.is_available()
        self._has_gpu = self._has_mps or torch.cuda.device_count() > 0

    def start(self, index: int) -> None:
        # Only the low 32 bits count on the CPU, so add: a hash would collide within 100,000 items.
        seed = (self._seed + index) % (1 << 62) | 1 << 62
        (self._torch if self._has_gpu else self._generator).manual_seed(seed)

    def _read(self) -> object:
        # The offsets are 0 after seeding, and there are none until CUDA has started.
        on_cuda = sum(each.get_offset() for each in self._torch.cuda.default_generators)
        on_mps = self._has_mps and self._torch.mps.get_rng_state().tolist()
        return super()._read(), on_cuda, on_mps


def for_generator(generator: Any, seed: int) -> Stream:
    """Return the quickest kind of stream that suits the generator."""
    if generator is getattr(sys.modules.get("torch"), "default_generator", None):
        return _TorchStream(generator, seed)
    if type(generator) is random.Random:
        return _PythonStream(generator, seed)
    is_legacy = type(generator) in loaded_classes("numpy.random", "RandomState")
    if is_legacy and type(rng.bit_generator_of(generator)).__name__ == "MT19937":
        return _NumpyStream(generator, seed)
    return Stream(generator, seed)
