"""In a seeded notebook, this module gives each item random streams of its own, and notes draws.

The kernel makes a seed from the state of each seeded generator (`run.notebook_seeds`). An item's
stream depends only on that seed and the item's index, so it is the same for any number of workers.

Nothing tells in advance whether an item will draw, since libraries draw in compiled code. So a worker
starts the streams before each item, and compares the states afterwards. That takes some microseconds
for each generator, which is many times what the quickest items take. Therefore a generator *rests*
once many quick items have not drawn from it: it is then started and compared once for each chunk.

One hole remains. If an item draws from a resting generator, that chunk's numbers depend on where the
chunk began. Running it again would repeat its side effects, so the user gets a warning instead.
"""

import ctypes
import functools
import hashlib
import math
import random
import sys
import time
from collections.abc import Callable
from typing import Any

from nbpar.adapters import twister_internals
from nbpar.runtime.common.protocol import Draw
from nbpar.transfer.objects.type_checks import loaded_classes
from nbpar.transfer.reducers import lazy_rng, rng
from . import seed_traces

#: No generator rests before the worker has spent this many seconds on starting streams.
_TRIAL_SECONDS = 0.05
#: Generators rest while an item takes less than this many times as long as starting its streams.
_QUICK = 2
#: Adding this makes a key for `random` too long to be taken for a seed of the user's.
_LONG_KEY = 1 << 64 * seed_traces.LONGEST_KEY
#: An item's further tries get other streams, or a retry would fail in the same way.
_TRY_STEP = 0x9E3779B97F4A7C15


class _Stream:
    """This starts a generator's stream for an item, and reads its state. It suits any generator."""

    def __init__(self, name: str, generator: Any, seed: int) -> None:
        self.name, self.generator, self.seed = name, generator, seed
        #: The lowest index of an item that has drawn, and the state before the current item.
        self.first: float = math.inf
        self.before: object = None
        self.read = self._reader()

    def _reader(self) -> Callable[[], object]:
        return functools.partial(rng.progress_of, self.generator)

    def start(self, index: int) -> None:
        rng.reseed(self.generator, self.seed, index)

    def was_seeded_by_item(self) -> bool:
        return False


class _TwisterStream(_Stream):
    """This is the base of the quicker streams, for the libraries' Mersenne Twisters.

    They leave no trace of a seed, so that a seed which the item itself sets can be seen.
    """

    def was_seeded_by_item(self) -> bool:
        return seed_traces.is_seeded(self.generator)


class _PythonStream(_TwisterStream):
    def _reader(self) -> Callable[[], object]:
        return twister_internals.state_reader(self.generator)

    def start(self, index: int) -> None:
        self.generator.seed(_LONG_KEY | self.seed << 64 | index)


class _NumpyStream(_TwisterStream):
    def _reader(self) -> Callable[[], object]:
        self._bits = sys.modules["numpy.random"].MT19937()
        self._twister = twister_internals.NumpyTwister(self._bits)
        return self._twister.read

    def start(self, index: int) -> None:
        key = (self.seed << 64 | index).to_bytes(16, "little")
        self._twister.write(hashlib.shake_128(key).digest(4 * twister_internals.WORDS))
        self.generator.__init__(self._bits)  # This also drops a normal draw that was held over.


class _TorchStream(_TwisterStream):
    def _reader(self) -> Callable[[], object]:
        self._torch = sys.modules["torch"]
        self._has_gpu = _has_gpu()
        return self._read_with_gpus if self._has_gpu else self._read

    def _read(self) -> object:
        state = self.generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel())

    def _read_with_gpus(self) -> object:
        torch = self._torch
        # The offsets are 0 after seeding, and there are none until CUDA has started.
        offsets = sum(generator.get_offset() for generator in torch.cuda.default_generators)
        on_apple = torch.backends.mps.is_available() and torch.mps.get_rng_state().tolist()
        return self._read(), offsets, on_apple

    def start(self, index: int) -> None:
        # Only the low 32 bits count on the CPU, so add: a hash would collide within 100,000 items.
        seed = (self.seed + index) % (1 << 62) | 1 << 62
        (self._torch if self._has_gpu else self.generator).manual_seed(seed)


@functools.cache
def _has_gpu() -> bool:
    torch = sys.modules["torch"]
    return bool(torch.cuda.device_count() or torch.backends.mps.is_available())


def _stream_type(name: str, generator: Any) -> type[_Stream]:
    if name == "torch":
        return _TorchStream
    if type(generator) is random.Random:
        return _PythonStream
    if type(generator) in loaded_classes("numpy.random", "RandomState"):
        is_twister = type(rng.bit_generator_of(generator)).__name__ == "MT19937"
        return _NumpyStream if is_twister else _Stream
    return _Stream


class ItemStreams:
    """This is a worker's side of the notebook's seeds, which come by their generators' names."""

    def __init__(self, seeds: dict[str, int]) -> None:
        self._seeds = dict(seeds)
        self._streams: list[_Stream] = []
        #: In the current chunk, the streams that start with each item, and those that rest.
        self._active: list[_Stream] = []
        self._resting: list[_Stream] = []
        #: By id, the names of the generators that start their own streams when they are used.
        self._lazy: dict[int, str] = {}
        self._turn = lazy_rng.Turn()
        self._draws: dict[str, Draw] = {}
        #: The current item's index, or None between chunks, and the chunk's first index.
        self._index: int | None = None
        self._start = self._shift = 0
        #: When the chunk began, the seconds it has spent on streams, and those that an item needs.
        self._began = self._spent = self._cost = 0.0
        self._trial_left = _TRIAL_SECONDS
        self._is_quick = False

    def adopt(self, name: str, generator: Any) -> bool:
        """Take on a generator if the notebook has a seed for it, and return whether it has."""
        if name not in self._seeds:
            return False
        seed = self._seeds.pop(name)
        if lazy_rng.follow(generator, seed, self._turn):
            self._lazy[id(generator)] = name
            return True
        self._streams.append(stream := _stream_type(name, generator)(name, generator, seed))
        if self._index is not None:  # The current item has imported the library.
            self._active.append(stream)
            self._begin(stream, self._index)
        return True

    def start_chunk(self, start: int, tries: int) -> Callable[[int], None] | None:
        """Begin a chunk. Return what to call with each item's index, if anything is needed."""
        self._start = self._index = start
        self._shift = tries * _TRY_STEP
        may_rest = self._is_quick and self._trial_left <= 0
        self._resting = [s for s in self._streams if may_rest and s.first == math.inf]
        self._active = [s for s in self._streams if s not in self._resting]
        for stream in self._resting:
            self._begin(stream, start)
        self._began, self._spent = time.perf_counter(), 0.0
        return self._start_item if self._active or self._lazy or not may_rest else None

    def _start_item(self, index: int) -> None:
        began = time.perf_counter()
        self._note_draws()
        self._index = index
        self._turn.begin((index + self._shift) % (1 << 64))
        for stream in self._active:
            self._begin(stream, index)
        self._spent += time.perf_counter() - began

    def _begin(self, stream: _Stream, index: int) -> None:
        stream.start((index + self._shift) % (1 << 64))
        stream.before = stream.read() if index < stream.first else None

    def _note_draws(self) -> None:
        """Note the generators that the current item is the first to have drawn from."""
        assert self._index is not None
        for stream in self._active:
            if stream.before is not None and stream.read() != stream.before:
                self._note(stream, self._index, repeats=True)
        while self._turn.used:
            name = self._lazy[id(self._turn.used.pop())]
            self._draws.setdefault(name, Draw(self._index))

    def _note(self, stream: _Stream, index: int, *, repeats: bool) -> None:
        stream.first, stream.before = index, None
        self._draws[stream.name] = Draw(index, repeats, stream.was_seeded_by_item())

    def end_chunk(self, count: int) -> dict[str, Draw]:
        """End a chunk of ``count`` items. Return the new first draws, by their generators' names."""
        seconds = time.perf_counter() - self._began - self._spent
        self._note_draws()
        for stream in self._resting:
            if stream.read() != stream.before:
                self._note(stream, self._start, repeats=False)
        for stream in self._streams:
            stream.before = None
        if not self._resting:
            self._cost = self._spent / max(1, count)
        self._trial_left -= self._spent
        self._is_quick = seconds < _QUICK * self._cost * count
        draws, self._draws, self._index = self._draws, {}, None
        return draws
