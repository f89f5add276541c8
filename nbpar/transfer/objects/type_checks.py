"""Tells arrays, tensors, models and frames from other values, and imports no library to do so."""

from __future__ import annotations

import sys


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
