"""Checks that the ranks cut up the same thing. Each shuffling it for itself is a common slip."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Sequence
from typing import Any

from nbpar.errors import warn

_SAMPLES = 64
_CALLS = 32
_PLAIN = (int, str, bytes, float)

#: In a worker: a checksum for each of this run's first `shard` calls, by where the call is.
seen: dict[tuple[str, int], list[int]] = {}


def _order(seq: Any) -> list[Any]:
    """A sample of the items, where looking at them costs nothing and runs no code of the user's."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(seq, (pandas.DataFrame, pandas.Series)):
        seq = seq.index
    elif isinstance(getattr(seq, "__dict__", {}).get("indices"), (list, range)):
        seq = seq.indices  # what random_split returns
    step = max(1, len(seq) // _SAMPLES)
    if type(seq) in (list, tuple, range):
        return [str(v) for v in seq[::step] if isinstance(v, _PLAIN) or hasattr(v, "__fspath__")]
    if hasattr(seq, "tolist") and len(getattr(seq, "shape", ())) == 1:
        return [v for v in seq[::step].tolist() if isinstance(v, _PLAIN)]
    return []


def note(seq: Any, place: tuple[str, int]) -> None:
    if len(sums := seen.setdefault(place, [])) < _CALLS:
        sums.append(zlib.crc32(ascii((len(seq), _order(seq))).encode()))


def check(by_rank: Sequence[dict[tuple[str, int], list[int]]]) -> None:
    for place in by_rank[0] if by_rank else ():
        calls = [rank.get(place, []) for rank in by_rank]
        if any(len(set(sums)) > 1 for sums in zip(*calls, strict=False)):
            warn(
                f"nbpar.shard on line {place[1]} was given different items, or another order, on each "
                "rank, so the parts overlap and leave items out. Shuffle or split in the notebook, "
                "or use nbpar.shard(items, shuffle=True)."
            )
