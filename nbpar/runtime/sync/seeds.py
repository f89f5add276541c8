"""This module gives each worker, or with a seed each item, random streams of its own."""

import contextlib
import copy
import functools
import hashlib
import os
import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from nbpar.transfer.reducers import lazy_rng, rng
from .item_streams import ItemStreams


def hashed(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


@functools.lru_cache(maxsize=1024)
def _stream(seed: int, name: str) -> int:
    return hashed(f"{seed}/{name}".encode())


def next_name(label: str, counts: Counter[str]) -> str:
    """Count one more generator in the variable ``label``, and return a name that only it has."""
    counts[label] += 1
    return f"{label}#{counts[label]}"


class Seeder:
    """This seeds the libraries' global generators, and with ``split`` the notebook's own as well.

    ``captured`` is a growing list of the notebook's generators, each with its variable's name.
    Those that the notebook has seeded are handed on to ``streams``.
    """

    def __init__(
        self,
        seed: int | None,
        captured: list[tuple[str, Any]],
        *,
        split: bool,
        streams: ItemStreams | None = None,
    ) -> None:
        self._streams = streams
        self._seed = int.from_bytes(os.urandom(16), "little") if seed is None else seed
        self._captured = captured
        self._split = split
        #: These generators are reseeded at each start, each from its family of streams.
        self._eager: list[tuple[Any, int]] = []
        self._turn = lazy_rng.Turn()
        self._counts: Counter[str] = Counter()
        self._states: list[Any] = []

    def start(self, index: int) -> None:
        """Begin the streams of one rank or item."""
        self._turn.begin(index)
        for library in rng.LIBRARIES:
            if library in sys.modules:
                self.seed_library(library)
        for generator, stream in self._eager:
            rng.reseed(generator, stream, index)

    def seed_library(self, library: str) -> None:
        if self._streams and self._streams.has(library):
            return  # It was imported in this run. Another seed would pass for one of the user's.
        stream = _stream(self._seed, library)
        rng.reseed(rng.global_generator(library), stream, self._turn.index)
        torch = sys.modules[library]
        if library == "torch" and (torch.version.cuda or torch.backends.mps.is_built()):
            torch.manual_seed(torch.default_generator.initial_seed())  # This seeds the GPUs too.
        if self._streams:
            self._streams.adopt(library, rng.global_generator(library))

    def adopt_new(self) -> None:
        """Take on the generators that have arrived since the last call."""
        for label, generator in self._captured[len(self._states) :]:
            stream = _stream(self._seed, name := next_name(label, self._counts))
            is_handed_on = self._streams and self._streams.adopt(name, generator)
            if is_handed_on or lazy_rng.follow(generator, stream, self._turn):
                self._states.append(None)
                continue
            if self._split:
                self._eager.append((generator, stream))
            if self._split or rng.is_librarys(generator):
                rng.reseed(generator, stream, self._turn.index)
            self._states.append(rng.state_of(generator))

    def used_generators(self) -> set[str]:
        """Return the names of the notebook's generators that have been drawn from."""
        pairs = zip(self._captured, self._states, strict=False)
        return {
            label
            for (label, g), state in pairs
            if state is not None and rng.state_of(g) != state and not rng.is_librarys(g)
        }


@contextlib.contextmanager
def preserved(captured: list[tuple[str, Any]]) -> Iterator[None]:
    """Put the global and the captured generators back as they were before the block.

    A library that the block imports is left unseeded, as its import would have left it.
    """
    absent = set(rng.LIBRARIES) - sys.modules.keys()
    loaded = [rng.global_generator(name) for name in rng.LIBRARIES if name not in absent]
    states = [(g, rng.state_of(g)) for g in (*loaded, *(g for _, g in captured))]
    # Seeding leaves a trace in numpy's bit generator that cannot be undone, so a copy stands in.
    in_numpy = None if "numpy.random" in absent else rng.global_generator("numpy.random")
    if in_numpy is not None:
        in_numpy.__init__(copy.copy(bits := rng.bit_generator_of(in_numpy)))
    try:
        yield
    finally:
        if in_numpy is not None:
            in_numpy.__init__(bits)
        for generator, state in states:
            rng.set_state(generator, state)
        for name in absent & sys.modules.keys():
            rng.unseed(name)
