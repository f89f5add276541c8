"""This adapter reaches the state of the Mersenne Twisters in `random` and numpy.

Their public getters and setters convert 624 words one by one, which takes longer than a quick item.
"""

import ctypes
import random
import struct
from collections.abc import Callable
from typing import Any

WORDS = 624
#: In both libraries, this is the position of a twister that has been seeded and not drawn from.
_FRESH = struct.pack("I", WORDS)


def _memory(address: int) -> memoryview:
    return memoryview((ctypes.c_char * (4 * WORDS + 4)).from_address(address)).cast("B")


def state_reader(generator: random.Random) -> Callable[[], object]:
    """Return a quick function that gives a copy of the generator's state."""
    memory = _memory(id(generator) + object.__basicsize__)
    *words, position = random.Random.getstate(generator)[1]
    is_as_expected = memory == struct.pack(f"{WORDS + 1}I", position, *words)
    return memory.tobytes if is_as_expected else generator.getstate


class NumpyTwister:
    """This reads and writes the state of numpy's MT19937, which is its words and then a position."""

    def __init__(self, bits: Any) -> None:
        self._bits, self._memory = bits, _memory(bits.ctypes.state_address)
        self.read = self._memory.tobytes

    def write(self, words: bytes) -> None:
        self._memory[:] = words + _FRESH
