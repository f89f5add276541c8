"""This module checks that every rank gave `nbpar.shard` the same items in the same order.

It is a common mistake for each rank to shuffle the items for itself. The parts then overlap.
"""

import datetime
import zlib
from collections.abc import Sequence
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.objects.rows import Rows
from .protocol import ShardChecksums
from .state import STATE

_SAMPLED_ITEMS = 64
_CHECKED_CALLS = 32
_PLAIN = (int, str, bytes, float, datetime.date)


def _sample(seq: Any) -> list[Any]:
    """Return some of the items, if looking at them is cheap and runs none of the user's code."""
    if isinstance(getattr(seq, "__dict__", {}).get("indices"), (list, range)):
        seq = seq.indices  # This is what torch's random_split returns.
    step = max(1, len(seq) // _SAMPLED_ITEMS)
    if type(seq) in (list, tuple, range):
        return [str(v) for v in seq[::step] if isinstance(v, _PLAIN) or hasattr(v, "__fspath__")]
    if hasattr(seq, "tolist") and len(getattr(seq, "shape", ())) == 1:
        return [v for v in seq[::step].tolist() if isinstance(v, _PLAIN)]
    return []


def _sample_rows(rows: Rows) -> list[Any]:
    """Return some values of a table's first plain column. Later ones may be a rank's own."""
    columns = rows.columns(range(0, rows.length, max(1, rows.length // _SAMPLED_ITEMS)))
    plain = ([value for value in column if isinstance(value, _PLAIN)] for column in columns)
    return next(filter(None, plain), [])


def record(seq: Any, rows: Rows | None, place: tuple[str, int]) -> None:
    """In a worker, note what `shard` was given at this file and line. A table has ``rows``."""
    if len(sums := STATE.run.shard_checksums.setdefault(place, [])) < _CHECKED_CALLS:
        seen = (rows.length, _sample_rows(rows)) if rows else (len(seq), _sample(seq))
        sums.append(zlib.crc32(ascii(seen).encode()))


def compare(by_rank: Sequence[ShardChecksums]) -> None:
    """In the kernel, warn of each place where the ranks' records differ."""
    for place in by_rank[0] if by_rank else ():
        calls = [rank.get(place, []) for rank in by_rank]
        if any(len(set(sums)) > 1 for sums in zip(*calls, strict=False)):
            warn(
                f"nbpar.shard on line {place[1]} was given different items, or another order, on each "
                "rank, so the parts overlap and leave items out. Shuffle or split in the notebook, "
                "or use nbpar.shard(items, shuffle=True)."
            )
