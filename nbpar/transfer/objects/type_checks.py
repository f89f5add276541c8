"""Tells arrays, tensors, models and frames from other values, and imports no library to do so."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

#: Iterating over these gives the same items as indexing them.
_DATASETS = (
    ("numpy", "ndarray"),
    ("torch", "Tensor"),
    ("torch.utils.data", "Dataset"),
    ("datasets", "Dataset"),
    ("nbpar.store.lazy", "Lazy"),
)


def loaded_classes(module: str, *names: str) -> tuple[type, ...]:
    """Return the named classes of a library, or none of them if it has not been imported."""
    library = sys.modules.get(module)
    if library is None:
        return ()
    return tuple([kind for name in names if (kind := getattr(library, name, None))])


def is_loaded_kind(value: object, module: str, *names: str) -> bool:
    library = sys.modules.get(module)
    return library is not None and isinstance(value, tuple(getattr(library, n) for n in names))


def is_array(value: object) -> bool:
    return is_loaded_kind(value, "numpy", "ndarray")


def is_tensor(value: object) -> bool:
    return is_loaded_kind(value, "torch", "Tensor")


def is_module(value: object) -> bool:
    return is_loaded_kind(value, "torch.nn", "Module")


def is_frame(value: object) -> bool:
    return is_loaded_kind(value, "pandas", "DataFrame", "Series", "Index")


def is_dataset(source: Any) -> bool:
    """Whether ``source`` is read as ``source[i]`` for ``i`` up to its length."""
    kind = type(source)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")) or isinstance(
        source, Mapping
    ):
        return False
    if isinstance(source, getattr(sys.modules.get("torch.utils.data"), "IterableDataset", ())):
        return False
    known = tuple(
        k for module, name in _DATASETS if (k := getattr(sys.modules.get(module), name, None))
    )
    return isinstance(source, known) or getattr(kind, "__iter__", None) in (None, Sequence.__iter__)
