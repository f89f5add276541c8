"""In a seeded notebook, this module gives each item random streams of its own, and notes draws.

The kernel makes a seed from the state of each seeded generator (`run.notebook_seeds`). An item's
stream depends only on that seed and the item's index, so it is the same for any number of workers.

Nothing tells in advance whether an item will draw, since libraries draw in compiled code. So a worker
starts the streams before each item, and looks for draws afterwards. That takes many times as long as
the quickest items. Therefore a generator becomes *idle* once many quick items have not drawn from it,
and is then started and checked only once for each chunk.

One hole remains. If an item draws from an idle generator, that chunk's numbers depend on where the
chunk began. Running it again would repeat its side effects, so the user gets a warning instead.
"""

import math
import time
from collections.abc import Callable
from typing import Any

from nbpar.runtime.common.protocol import Draw
from nbpar.transfer.reducers import lazy_rng
from . import streams

#: No generator becomes idle before the worker has spent this many seconds on streams.
_TRIAL_SECONDS = 0.05
#: An item is quick if it takes less than this many times as long as its streams.
_QUICK = 4
#: An item's further tries get other streams, or a failure that a draw caused would happen again.
_TRY_STEP = 0x9E3779B97F4A7C15


class ItemStreams:
    """This is a worker's side of the notebook's seeds, which come by their generators' names."""

    def __init__(self, seeds: dict[str, int]) -> None:
        self._seeds = dict(seeds)
        #: The streams that start with each item, and those that start with each chunk.
        self._active: dict[str, streams.Stream] = {}
        self._idle: dict[str, streams.Stream] = {}
        #: By id, the names of the generators that start their own streams when they are used.
        self._lazy: dict[int, str] = {}
        self._turn = lazy_rng.Turn()
        #: By name, the lowest index that has drawn. Later items need not be checked.
        self._first: dict[str, int] = {}
        self._watched: list[str] = []
        self._draws: list[Draw] = []
        #: The current item's index, or None between chunks.
        self._index: int | None = None
        self._chunk_start = self._shift = 0
        #: When the chunk began, the seconds it has spent on streams, and those that an item needs.
        self._began = self._spent = self._cost = 0.0
        self._trial_left = _TRIAL_SECONDS
        self._may_idle = False

    def adopt(self, name: str, generator: Any) -> bool:
        """Take on a generator if the notebook has a seed for it, and return whether it has."""
        if (seed := self._seeds.pop(name, None)) is None:
            return False
        if lazy_rng.follow(generator, seed, self._turn):
            self._lazy[id(generator)] = name
            return True
        stream = streams.for_generator(generator, seed)
        (self._idle if self._may_idle else self._active)[name] = stream
        if self._index is not None:  # The current item has imported the library.
            stream.watch(self._shifted(self._index))
            if not self._may_idle:
                self._watched.append(name)
        return True

    def has(self, name: str) -> bool:
        """Return whether the generator of this name has a stream here."""
        return name in self._active or name in self._idle

    def start_chunk(self, start: int, tries: int) -> Callable[[int], None] | None:
        """Begin a chunk. Return what to call with each item's index, if anything is needed."""
        self._chunk_start = self._index = start
        self._shift = tries * _TRY_STEP
        for stream in self._idle.values():
            stream.watch(self._shifted(start))
        self._began, self._spent = time.perf_counter(), 0.0
        return self._start_item if self._active or self._lazy or not self._may_idle else None

    def end_chunk(self, count: int) -> list[Draw]:
        """End a chunk of ``count`` items, and return the draws that the kernel has to know of."""
        seconds = time.perf_counter() - self._began - self._spent
        self._check_item()
        for name, stream in self._idle.items():
            if stream.was_used():
                self._note(Draw(self._chunk_start, name, False, stream.has_own_seed()))
        if not self._may_idle:
            self._cost = self._spent / max(1, count)
        self._trial_left -= self._spent
        self._may_idle = may_idle = self._trial_left <= 0 and seconds < _QUICK * self._cost * count
        every = self._active | self._idle
        self._idle = {name: every[name] for name in every if may_idle and name not in self._first}
        self._active = {name: every[name] for name in every if name not in self._idle}
        draws, self._draws, self._index = self._draws, [], None
        return draws

    def _shifted(self, index: int) -> int:
        return (index + self._shift) % (1 << 64)

    def _start_item(self, index: int) -> None:
        began = time.perf_counter()
        self._check_item()
        self._index = index
        self._turn.begin(self._shifted(index))
        for name, stream in self._active.items():
            if index < self._first.get(name, math.inf):
                stream.watch(self._turn.index)
                self._watched.append(name)
            else:
                stream.start(self._turn.index)
        self._spent += time.perf_counter() - began

    def _check_item(self) -> None:
        """Note the generators that the current item is the first to have drawn from."""
        assert self._index is not None
        while self._watched:
            if (stream := self._active[name := self._watched.pop()]).was_used():
                self._note(Draw(self._index, name, True, stream.has_own_seed()))
        while self._turn.used:
            name = self._lazy[id(self._turn.used.pop())]
            if self._index < self._first.get(name, math.inf):
                self._note(Draw(self._index, name, True, False))

    def _note(self, draw: Draw) -> None:
        self._first[draw.name] = draw.item
        self._draws.append(draw)
