"""This module makes a process behave as if it had GPUs, so that nbpar's logic can be tested.

CPU tensors take the path of GPU tensors, and the few functions of `torch.cuda` that nbpar calls
follow their documentation. It shows nothing about what a real GPU does.
"""

import contextlib
import os
import weakref
from types import SimpleNamespace

import torch

from nbpar.runtime.gpus import spreading
from nbpar.system import nvidia
from nbpar.transfer.reducers import gpu_tensors


def _state():
    """Return this process's CUDA. In a global of this module it would last only for one run."""
    # `order` is the value of CUDA_VISIBLE_DEVICES at the start, and `blocks` has each allocation.
    unstarted = SimpleNamespace(order=None, has_failed=False, blocks=[])
    return vars(nvidia).setdefault("stand_in", unstarted)


class Block:
    """This is an allocation. As in torch, its memory stays reserved after it has been freed."""

    def __init__(self, size):
        current_card()
        _state().blocks.append((weakref.ref(self), size))


def current_card():
    """Start CUDA, and return the card that is "cuda:0" here. Raise if the context has failed."""
    state = _state()
    state.order = state.order or os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    if state.has_failed:
        raise RuntimeError("CUDA error: device-side assert triggered")
    return state.order.split(",")[0]


def read(index):
    """Read an element of three, and fail for good if the index is out of range."""
    _state().has_failed |= index > 2
    current_card()
    return 1.0


def _empty_cache():
    _state().blocks = [(block, size) for block, size in _state().blocks if block()]


def install(gpus=1):
    gpu_tensors._DEVICE_TYPES = ("cpu",)
    nvidia.has_several_gpus = lambda: gpus > 1
    nvidia.is_driver_started = lambda: _state().order is not None
    spreading.gpu_count.cache_clear()
    cuda = torch.cuda
    cuda.is_initialized = nvidia.is_driver_started
    cuda.device_count = lambda: gpus
    cuda.device = lambda gpu: contextlib.nullcontext()
    cuda.current_stream = lambda: SimpleNamespace(query=current_card)
    cuda.memory_reserved = lambda gpu: 0 if gpu else sum(size for _, size in _state().blocks)
    cuda.mem_get_info = lambda device: (8 << 30, 16 << 30)
    cuda.empty_cache = _empty_cache
