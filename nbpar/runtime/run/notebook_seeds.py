"""This module makes a run repeat if the notebook has seeded its random generators.

Workers cannot continue the notebook's stream, because an item does not know how much the earlier ones
draw. So each seeded generator gives the run a seed, which is a hash of its state, and from which every
item gets a stream of its own (`sync.item_streams`). Reading the state leaves it as it is.

If an item draws, the notebook's generator advances by one number, so the next run gets another seed.
Only the items that the caller has used count, since how far the workers ran ahead depends on timing.
A background run advances it only when the caller waits for its end, as the caller may be drawing too.
"""

import math
import sys
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Any

from nbpar.errors import warn
from nbpar.runtime.common.protocol import Draw
from nbpar.runtime.common.state import STATE
from nbpar.runtime.sync import seed_traces, seeds
from nbpar.transfer.reducers import rng
from .console import Console


class _Session:
    """This is what the runs of one kernel share."""

    def __init__(self) -> None:
        #: These seeds are taken by runs whose generators have not advanced yet. Runs that overlap
        #: would otherwise draw the same numbers.
        self.taken: set[int] = set()
        self.lock = threading.RLock()
        self.has_explained = False


_SESSION = _Session()


class NotebookSeeds:
    """This is the kernel's side of the notebook's seeds, for one run."""

    def __init__(self, console: Console, *, background: bool) -> None:
        self._console, self._background = console, background
        #: A worker's generators were all started by nbpar, so its own runs follow them in silence.
        self._is_nested = STATE.run.globals is not None
        #: These are by name, for the generators that may have a seed and have not advanced yet.
        self.seeds: dict[str, int] = {}
        self._generators: dict[str, Any] = {}
        self.draws: dict[str, Draw] = {}

    def take(self, captured: Iterable[tuple[str, Any]], *, split: bool) -> None:
        """Make seeds from the libraries' generators, and with ``split`` from the ``captured``."""
        found = {name: rng.global_generator(name) for name in rng.LIBRARIES if name in sys.modules}
        counts: Counter[str] = Counter()
        for label, generator in captured:
            name = seeds.next_name(label, counts)
            if split or rng.is_librarys(generator):
                found[name] = generator
        for name, generator in found.items():
            if self._is_nested or seed_traces.may_be_seeded(generator):
                # When a background run ends depends on timing, so it must not affect other runs.
                seed = seeds.hashed(
                    f"{name}/{self._background}".encode() + rng.digest_of(generator)
                )
                with _SESSION.lock:
                    while seed in _SESSION.taken:
                        seed = seeds.hashed(str(seed).encode())
                    self.seeds[name], self._generators[name] = seed, generator
                    _SESSION.taken.add(seed)

    def note(self, draws: dict[str, Draw]) -> None:
        """Take in the draws that a worker has reported, and keep each generator's first."""
        for name, draw in draws.items():
            if name in self.seeds:
                first = self.draws.get(name, draw)
                repeats = first.repeats and (draw.repeats or draw.has_own_seed)
                self.draws[name] = min(first, draw)._replace(repeats=repeats)
                if self._background and first is draw:
                    self._explain(name, draw)

    def advance(self, used: float = math.inf) -> None:
        """Advance each generator that one of the first ``used`` items has drawn from."""
        for name, draw in list(self.draws.items()):
            if draw.item < used and self.draws.pop(name, None):
                if not self._background:
                    self._explain(name, draw)
                rng.advance(self._generators[name])
                self._release(name)

    def close(self) -> None:
        """Give up the seeds, except those that a background run has drawn on."""
        if not self._background:
            self.draws.clear()
        for name in self.seeds.keys() - self.draws.keys():
            self._release(name)

    def _release(self, name: str) -> None:
        _SESSION.taken.discard(self.seeds.pop(name))
        del self._generators[name]

    def _explain(self, name: str, draw: Draw) -> None:
        if self._is_nested or (draw.repeats and (_SESSION.has_explained or self._console.quiet)):
            return
        if draw.has_own_seed or not seed_traces.is_seeded(self._generators[name]):
            return
        label = name.partition("#")[0].replace("numpy.", "np.")
        source = f"`{label}`" if label else "a random generator"
        if draw.repeats:
            _SESSION.has_explained = True
            self._console.hint(
                f"the workers drew from {source} in streams of their own, so the numbers are not "
                "the plain cell's. They repeat whenever the notebook's seed does."
            )
        else:
            warn(
                f"Some numbers from {source} will not repeat, because the first draw came after "
                "many quick items that drew nothing. Pass --seed (seed=) to make all of them repeat."
            )
