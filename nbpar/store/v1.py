"""The pickles in version 1 records name these functions.

Folders are kept for ever, so this module's name, and these names and arguments, never change.
"""

import math
from typing import Any


def array(data: Any, descr: Any, shape: tuple[int, ...], order: str) -> Any:
    """Rebuild an array. ``descr`` is the element type, as in a .npy file."""
    import numpy as np

    dtype = descr if isinstance(descr, str) else np.lib.format.descr_to_dtype(descr)
    return np.ndarray(shape, dtype, data if len(data) else None, order=order)


def scalar(data: bytes, descr: str) -> Any:
    return array(data, descr, (), "C")[()]


def tensor(data: Any, dtype: str, shape: tuple[int, ...], requires_grad: bool) -> Any:
    import torch

    kind = getattr(torch, dtype)
    made = torch.empty(0 if math.prod(shape) else shape, dtype=kind, device="cpu")
    if math.prod(shape):
        made.set_(torch.frombuffer(data, dtype=torch.uint8).untyped_storage(), 0, shape)
    return made.requires_grad_() if requires_grad else made
