"""This module starts kernels that have a GPU, or a stand-in for one."""

import shutil
from pathlib import Path

import pytest

from .kernel import Kernel

needs_cuda = pytest.mark.skipif(not shutil.which("nvidia-smi"), reason="needs a CUDA GPU")

_COMMON = """
    import copy, os, time, torch
    from torch import nn
    nbpar.configure(workers=2, quiet=True)
    def gpu_memory(): return sum(p.gpu_memory for p in nbpar.stats().processes)
"""
#: Each defines the device `GPU`, `read(i)`, which fails the context for i > 2, and `allocate(n)`.
_STAND_IN = """
    import functools, gpu_stand_in
    from gpu_stand_in import Block as allocate, read
    def use_gpus(count):
        nbpar.setup(clear=True)
        nbpar.setup(functools.partial(gpu_stand_in.install, count))
    use_gpus(1)
    GPU = "cpu"
"""
_CUDA = """
    GPU = "cuda"
    def read(i): return torch.ones(3, device=GPU)[torch.tensor([i], device=GPU)].item()
    def allocate(size): return torch.empty(size, dtype=torch.uint8, device=GPU)
"""


def gpu_kernel(folder, *, real):
    """Yield a kernel, for a fixture."""
    shutil.copy(Path(__file__).with_name("gpu_stand_in.py"), folder)
    kernel = Kernel(folder, None if real else {"CUDA_VISIBLE_DEVICES": "4,5,6"})
    try:
        kernel.run(_COMMON)
        if real and not kernel.eval("torch.cuda.is_available()"):
            pytest.skip("needs a CUDA build of torch")
        kernel.run(_CUDA if real else _STAND_IN)
        yield kernel
    finally:
        kernel.close()
