"""This module spreads a map's workers over the machine's GPUs.

Calling `torch.cuda.set_device` in each worker would break code that works in the notebook: its
data would be on one GPU and its "cuda:0" on another, and results would come back on several. So
each worker sees all the GPUs in an order of its own, through CUDA_VISIBLE_DEVICES. Every index
stays valid, data keeps its index in both directions, and "cuda:0" is a different card in each.

The driver reads that variable once, when it starts, which even `torch.cuda.is_available` causes.
After that a worker can take no other order, so it is not used for another run.
"""

import functools
import os
import sys

from nbpar.runtime.common.state import STATE
from nbpar.system import nvidia

_VARIABLE = "CUDA_VISIBLE_DEVICES"


@functools.cache
def gpu_count() -> int:
    """Return the number of GPUs to spread over, which is at least 1. torch must be imported."""
    # torch counts with NVIDIA's management library, which does not start the driver but is slow.
    return max(1, sys.modules["torch"].cuda.device_count()) if nvidia.has_several_gpus() else 1


def shifted(visible: str | None, count: int, shift: int) -> str:
    """Return the variable's value with its ``count`` GPUs rotated left by ``shift`` places."""
    # CUDA ignores the first entry that is not a GPU and all after it, so those must not move up.
    gpus = visible.split(",")[:count] if visible is not None else list(map(str, range(count)))
    first = shift % len(gpus)
    return ",".join(gpu.strip() for gpu in gpus[first:] + gpus[:first])


def order_gpus() -> None:
    """Give this worker its order. Call it once torch and the notebook's environment are here."""
    if gpu_count() > 1 and (shift := STATE.run.ranks[0].gpu_shift):
        os.environ[_VARIABLE] = shifted(os.environ.get(_VARIABLE), gpu_count(), shift)


def is_order_fixed() -> bool:
    """Return whether this worker sees several GPUs, in an order that can no longer change."""
    return "torch" in sys.modules and gpu_count() > 1 and nvidia.is_driver_started()
