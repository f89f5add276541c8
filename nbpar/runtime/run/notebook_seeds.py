"""This module makes a run repeat if the notebook has seeded its random generators.

Workers cannot continue the notebook's stream, because an item does not know how much the earlier ones
draw. So each seeded generator gives the run a seed, which is a hash of its state, and from which every
item gets a stream of its own (`sync.item_streams`). Reading the state leaves it as it is.

If an item draws, the notebook's generator advances by one number, so the next run gets another seed.
That is left out if the notebook has itself drawn since the run began, as an `imap`'s input may have.
Only the items that the caller has used count, since how far the workers ran ahead depends on timing.
A pool's run advances it only when the caller waits for its end, as the caller may be drawing too. A
job advances it at its start, whether or not an item will draw, so that nothing depends on timing.
"""

import heapq
import math
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from nbpar.errors import warn
from nbpar.runtime.common.protocol import Draw
from nbpar.runtime.common.state import STATE
from nbpar.runtime.sync import seed_traces, seeds
from nbpar.transfer.reducers import rng
from .console import Console


class _Session:
    """This is what the runs of one kernel share."""

    def __init__(self) -> None:
        #: These seeds belong to runs whose generators have not advanced yet. Runs that overlap
        #: would otherwise draw the same numbers.
        self._taken: set[int] = set()
        self._lock = threading.RLock()
        self.has_explained = False

    def take(self, seed: int) -> int:
        with self._lock:
            while seed in self._taken:
                seed = seeds.hashed(str(seed).encode())
            self._taken.add(seed)
        return seed

    def give_back(self, seed: int) -> None:
        self._taken.discard(seed)


_SESSION = _Session()


class _Source(NamedTuple):
    """This is a generator that has given a run a seed, with its state at that time."""

    generator: Any
    digest: bytes
    seed: int


class NotebookSeeds:
    """This is the kernel's side of the notebook's seeds, for one run."""

    def __init__(self, console: Console, *, background: bool) -> None:
        self._console, self._background = console, background
        #: These are by name, for the generators that have not advanced yet.
        self._sources: dict[str, _Source] = {}
        #: These generators certainly have a seed of the user's, so a message may name them.
        self._certain: set[str] = set()
        #: This is a heap of the draws whose items the caller has not used yet.
        self.draws: list[Draw] = []

    def take(self, captured: Iterable[tuple[str, Any]], *, split: bool) -> dict[str, int]:
        """Return seeds for the libraries' generators, and with ``split`` for the ``captured``."""
        found = {name: rng.global_generator(name) for name in rng.LIBRARIES if name in sys.modules}
        counts: Counter[str] = Counter()
        for label, generator in captured:
            name = seeds.next_name(label, counts)
            if split or rng.is_librarys(generator):
                found[name] = generator
        inherited = STATE.run.seeded_generators
        for name, generator in found.items():
            if inherited is None:
                if (is_seeded := seed_traces.is_seeded(generator)) is False:
                    continue
                if is_seeded:
                    self._certain.add(name)
            elif name not in inherited:
                continue
            digest = rng.digest_of(generator)
            # When a background run ends depends on timing, so it must not affect other runs.
            seed = seeds.hashed(f"{name}/{self._background}".encode() + digest)
            self._sources[name] = _Source(generator, digest, _SESSION.take(seed))
        return {name: source.seed for name, source in self._sources.items()}

    def note(self, draws: Iterable[Draw]) -> None:
        """Take in the draws that a worker has reported."""
        for draw in draws:
            heapq.heappush(self.draws, draw)
            if self._background:  # The caller may never wait for the run's end.
                self._explain(draw)

    def advance(self, used: float = math.inf) -> None:
        """Advance each generator that one of the first ``used`` items has drawn from."""
        while self.draws and self.draws[0].item < used:
            draw = heapq.heappop(self.draws)
            if source := self._sources.pop(draw.name, None):
                if rng.digest_of(source.generator) == source.digest:
                    rng.draw(source.generator)
                _SESSION.give_back(source.seed)
            if not self._background:
                self._explain(draw)

    def advance_all(self) -> None:
        """Advance every generator that has given a seed."""
        while self._sources:
            rng.draw((source := self._sources.popitem()[1]).generator)
            _SESSION.give_back(source.seed)

    def close(self) -> None:
        """Give up the seeds, except those that a background run has drawn on."""
        if not self._background:
            self.draws.clear()
        for name in self._sources.keys() - {draw.name for draw in self.draws}:
            _SESSION.give_back(self._sources.pop(name).seed)

    def _explain(self, draw: Draw) -> None:
        if draw.has_own_seed or draw.name not in self._certain:
            return
        label = draw.name.partition("#")[0].replace("numpy.", "np.")
        source = f"`{label}`" if label else "a random generator"
        if not draw.repeats:
            self._certain.remove(draw.name)
            warn(
                f"Some numbers from {source} may not repeat, because a draw came after many quick "
                "items that drew nothing. Pass --seed (seed=) to make all of them repeat."
            )
        elif not (_SESSION.has_explained or self._console.quiet):
            _SESSION.has_explained = True
            self._console.hint(
                f"the workers drew from {source} in streams of their own, so the numbers are not "
                "the plain cell's. They are the same each time that you restart and run the notebook."
            )
