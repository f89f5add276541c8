"""This module tells from a random generator's state whether the user has seeded it.

Watching for calls of `seed` would miss those made before nbpar was imported, and those made through
a name that was bound earlier. But a seed leaves a trace, as it is much shorter than the entropy that
a library takes from the system. Numpy and torch remember their seed. Python's generator does not, so
its state is wound back to where it began.

Two holes remain. A seed that is as long as the system's entropy looks like no seed. So does a seed of
Python's global generator, if over 100,000 numbers were drawn between it and the import of nbpar.
"""

import functools
import random
import struct
from typing import Any

from nbpar.runtime.common.at_import import RANDOM_STATE_AT_IMPORT
from nbpar.transfer.reducers import rng

#: The system gives numpy 128 bits, so a seed below this limit comes from the user.
_NUMPY_LIMIT = 1 << 96
#: The system gives torch 64 bits. On Windows torch reads a clock instead, which may give fewer.
_TORCH_CERTAIN, _TORCH_LIMIT = 1 << 32, 1 << 48
#: A Mersenne Twister's state is a block of this many words.
WORDS = 624
#: Python makes a key of at most this many words from a number or a short string.
LONGEST_KEY = 32
#: The search for Python's seed goes back this many blocks, each of which serves 312 floats.
_MOST_BLOCKS = 400
_MASK = 0xFFFFFFFF
BLOCK = struct.Struct(f"<{WORDS}I")
_ONES = int.from_bytes(BLOCK.pack(*[1] * WORDS), "little")
_TOP_BITS, _LOW_BITS = _ONES << 31, _ONES * 0x7FFFFFFF


def is_seeded(generator: Any) -> bool | None:
    """Return whether the generator shows the trace of a seed, or None if that cannot be told."""
    if generator is rng.global_generator("random"):
        return _GLOBAL.look()
    if isinstance(generator, random.Random):  # There may be thousands, so the search is short.
        return _search(random.Random.getstate(generator)[1], most=2)
    if hasattr(generator, "manual_seed"):
        seed: int = generator.initial_seed()
        return None if _TORCH_CERTAIN <= seed < _TORCH_LIMIT else seed < _TORCH_CERTAIN
    # The older way of seeding, which `np.random.seed` uses, leaves no seed sequence.
    entropy = getattr(rng.seed_sequence_of(generator), "entropy", None)
    return not isinstance(entropy, int) or entropy < _NUMPY_LIMIT


def was_seeded_since(generator: random.Random, earlier: random.Random) -> bool:
    """Return whether the generator shows a seed from after it was in the state of ``earlier``."""
    known = _block_of(earlier.getstate()[1]), False
    return _search(generator.getstate()[1], known=known) is True


class _GlobalHistory:
    """This remembers what was last found for Python's global generator, where a search can end."""

    def __init__(self) -> None:
        self._last: tuple[int, bool | None] | None = None

    def look(self) -> bool | None:
        if self._last is None:
            # Some libraries draw as they are imported, so earlier draws are no sign of a seed.
            self._last = _block_of(RANDOM_STATE_AT_IMPORT), bool(_search(RANDOM_STATE_AT_IMPORT))
        state = random.getstate()[1]
        self._last = last = _block_of(state), _search(state, known=self._last)
        return last[1]


_GLOBAL = _GlobalHistory()


def _block_of(state: tuple[int, ...]) -> int:
    return int.from_bytes(BLOCK.pack(*state[:WORDS]), "little")


def _search(
    state: tuple[int, ...], most: int = _MOST_BLOCKS, known: tuple[int, bool | None] | None = None
) -> bool | None:
    """Return whether a state of Python's generator comes from a seed, or None if that is unknown.

    ``known`` is an earlier block with its answer. Winding back does not restore a seeded first word.
    """
    block = _block_of(state)
    if state[0] == 1 << 31:  # Seeding sets this word, and the first draw replaces it.
        return _has_short_key(block)
    for _ in range(most):
        if known and block >> 32 == known[0] >> 32:
            return known[1]
        if _has_short_key(block):
            return True
        block = _previous(block)
    return None


def _previous(block: int) -> int:
    """Undo one step of the Mersenne Twister. Word ``n`` of the state is at bit ``32 * n``.

    A step makes each new word from the top bit of the old one, the low bits of the next, and the word
    397 places on. That word is new for the last 227 places, so they are undone first.
    """
    old = 0
    for _ in range(3):  # Each pass gets 227 more words right.
        joined = _unmixed(block ^ (old >> 32 * 397 | block << 32 * 227))
        old = joined & _TOP_BITS | (joined << 32) & _LOW_BITS
    # The first word's low bits went into the last word of the same block.
    return old | _unmixed(old >> 32 * 623 ^ old >> 32 * 396) & 0x7FFFFFFF


def _unmixed(words: int) -> int:
    odd = words >> 31 & _ONES
    return ((words ^ odd * 0x9908B0DF) & _LOW_BITS) << 1 | odd


def _has_short_key(block: int) -> bool:
    """Return whether this is the state that `random.seed` makes from a short key.

    Seeding makes two passes over a fixed state. The first adds the key's words in a cycle, so
    undoing the passes gives a sequence that repeats.
    """
    count = LONGEST_KEY + 6
    words = struct.unpack(
        f"<{count}I", (block & ((1 << 32 * count) - 1)).to_bytes(4 * count, "little")
    )
    fixed, key = _fixed_state(), []
    before = 0
    for at in range(3, count):
        word = ((words[at] + at) ^ _spread(words[at - 1]) * 1566083941) & _MASK
        key.append((word - (fixed[at] ^ _spread(before) * 1664525)) & _MASK)
        before = word
    return key[1] in key[2:]


def _spread(word: int) -> int:
    return word ^ word >> 30


@functools.cache
def _fixed_state() -> list[int]:
    words = [19650218]
    for at in range(1, WORDS):
        words.append((1812433253 * _spread(words[-1]) + at) & _MASK)
    return words
