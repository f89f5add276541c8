"""Splitting a collection between the ranks."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from .runtime import identity
from .runtime.feed import is_dataset


class Shard:
    """Some items of a dataset, read when they are asked for."""

    def __init__(self, dataset: Any, indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Shard(self.dataset, self.indices[index])
        return self.dataset[self.indices[index]]

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in self.indices)

    def __repr__(self) -> str:
        return f"<shard of {len(self)} items of a {type(self.dataset).__name__}>"


def _loaded(module: str, *names: str) -> tuple[Any, ...]:
    return tuple(k for name in names if (k := getattr(sys.modules.get(module), name, None)))


def shard(seq: Any) -> Any:
    """This rank's part of ``seq``. The parts do not overlap, and together cover everything.

    A sequence, array, DataFrame, dict or dataset is cut into consecutive parts whose sizes differ
    by at most one. Any other iterable is dealt out in turn. Outside a rank, it is all of ``seq``.
    """
    if isinstance(seq, Set) and not isinstance(seq, type({}.keys()) | type({}.items())):
        raise TypeError(
            "A set has no order that the ranks agree on. Use nbpar.shard(sorted(items))."
        )
    if not (isinstance(seq, Iterable) or is_dataset(seq)):
        raise TypeError(
            f"shard takes a collection, as in nbpar.shard(range(n)); got {type(seq).__name__}."
        )
    rank, world_size, _ = identity.current()
    if world_size == 1:
        return seq
    sliced: tuple[Any, ...] = (
        list,
        tuple,
        range,
        str,
        bytes,
        *_loaded("numpy", "ndarray"),
        *_loaded("torch", "Tensor"),
    )
    sliced += _loaded("pandas", "Index")
    frames = _loaded("pandas", "DataFrame", "Series")
    if not (isinstance(seq, (*sliced, *frames, Mapping)) or is_dataset(seq)):
        dealt: Iterator[Any] = itertools.islice(seq, rank, None, world_size)
        return dealt
    each, extra = divmod(len(seq), world_size)
    start = rank * each + min(rank, extra)
    part = slice(start, start + each + (rank < extra))
    if isinstance(seq, sliced):
        return seq[part]
    if isinstance(seq, frames):
        return seq.iloc[part]
    if isinstance(seq, Mapping):
        return {key: seq[key] for key in itertools.islice(seq, part.start, part.stop)}
    return Shard(seq, range(part.start, part.stop))
