"""`nbpar.shard` splits a collection between the ranks."""

import functools
import importlib
import itertools
import random
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any

from .runtime.common import shard_check
from .runtime.common.options import whole_number
from .runtime.common.state import STATE
from .transfer.objects.rows import rows_of
from .transfer.objects.type_checks import is_dataset, is_instance, loaded_classes


class Shard:
    """This is a view of some items of a dataset, which are read when they are asked for."""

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


def _round_robin(items: Iterable[Any], rank: int, world_size: int, even: bool) -> Iterator[Any]:
    if not even:
        return itertools.islice(items, rank, None, world_size)
    return (group[rank] for group in zip(*[iter(items)] * world_size, strict=False))


def _row_of(batch: Any, rank: int) -> dict[str, Any]:
    return {name: batch[name][rank : rank + 1] for name in batch}


def _shard_stream(stream: Any, rank: int, world_size: int, even: bool) -> Any:
    """Return a rank's part of a Hugging Face `IterableDataset`, as another one."""
    if not even:  # If the files divide evenly, each rank reads only its own.
        split = importlib.import_module("datasets.distributed").split_dataset_by_node
        return split(stream, rank, world_size)
    batches = {"batched": True, "batch_size": world_size, "drop_last_batch": True}
    return stream.map(functools.partial(_row_of, rank=rank), features=stream.features, **batches)


def shard(
    seq: Any, *, shuffle: bool = False, seed: int = 0, epoch: int = 0, even: bool = False
) -> Any:
    """Return this rank's part of ``seq``. The parts do not overlap, and together cover everything.

    A sequence, array, table, dict or dataset is cut into consecutive parts whose sizes differ by
    at most one. Any other iterable is dealt out in turn. Outside a rank, it is all of ``seq``.
    The part of a pandas, polars, pyarrow, xarray, scipy.sparse or Hugging Face object has its type.
    An xarray object is cut along its first dimension.

    Args:
        shuffle: Cuts up a random order, which is the same on every rank for one seed and epoch.
        even: Leaves out the last few items, so that every rank has as many. Training needs that.
    """
    if isinstance(seq, Set) and not isinstance(seq, type({}.keys()) | type({}.items())):
        remedy = "Use nbpar.shard(sorted(items))."
        raise TypeError(f"A set has no order that the ranks agree on. {remedy}")
    if is_instance(seq, "polars", "LazyFrame"):
        remedy = "Collect it in the notebook, and use nbpar.shard(frame).lazy()."
        raise TypeError(f"A LazyFrame's rows are not known until it is collected. {remedy}")
    rows = rows_of(seq)
    if not (rows or isinstance(seq, Iterable) or is_dataset(seq)):
        got = type(seq).__name__
        raise TypeError(f"shard takes a collection, as in nbpar.shard(range(n)); got {got}.")
    order_key = f"{whole_number('seed', seed, 0, '42')}/{whole_number('epoch', epoch, 0, '3')}"
    rank, world_size, *_ = STATE.rank
    if world_size == 1 and not shuffle:
        return seq
    if is_instance(seq, "datasets", "IterableDataset"):
        stream = seq.shuffle(seed=random.Random(order_key).getrandbits(32)) if shuffle else seq
        return _shard_stream(stream, rank, world_size, even)
    plain = list, tuple, range, str, bytes
    sliced: tuple[Any, ...] = plain + loaded_classes("numpy", "ndarray")
    sliced += loaded_classes("torch", "Tensor") + loaded_classes("pandas", "Index")
    if not (rows or isinstance(seq, (*sliced, Mapping)) or is_dataset(seq)):
        if type(getattr(seq, "sampler", None)).__name__.endswith("RandomSampler"):
            raise TypeError(
                "Each rank would shuffle this loader differently, so the parts would overlap. "
                "Shard the dataset instead: DataLoader(nbpar.shard(dataset), shuffle=True)."
            )
        if shuffle:
            remedy = "Use nbpar.shard(list(items), shuffle=True)."
            raise TypeError(f"A {type(seq).__name__} cannot be shuffled. {remedy}")
        return _round_robin(seq, rank, world_size, even)
    if world_size > 1:
        caller = sys._getframe(1)
        shard_check.record(seq, rows, (caller.f_code.co_filename, caller.f_lineno))
    length = rows.length if rows else len(seq)
    each, extra = divmod(length, world_size)
    extra *= not even
    start = rank * each + min(rank, extra)
    part = slice(start, start + each + (rank < extra))
    order: Sequence[int] = range(length)
    if shuffle:
        order = random.Random(order_key).sample(order, len(order))
    elif isinstance(seq, sliced):
        return seq[part]
    if rows:
        return rows.take(order[part])
    if isinstance(seq, Mapping):
        keys = list(seq)
        return {keys[at]: seq[keys[at]] for at in order[part]}
    # A shuffled array would be a copy in every worker, so it is read item by item.
    return [seq[at] for at in order[part]] if isinstance(seq, plain) else Shard(seq, order[part])
