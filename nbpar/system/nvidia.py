"""This module asks about NVIDIA's GPUs and driver without starting CUDA. It knows only Linux."""

import ctypes
import glob

#: This is CUDA_ERROR_NOT_INITIALIZED, which the driver's functions return until `cuInit`.
_NOT_INITIALIZED = 3


def has_several_gpus() -> bool:
    """Return whether the machine has several GPUs, though this process may not see them all."""
    return len(glob.glob("/dev/nvidia[0-9]*")) > 1


def is_driver_started() -> bool:
    """Return whether any library has started CUDA's driver here. The machine must have a GPU."""
    count = ctypes.c_int()
    status: int = ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count))
    return status != _NOT_INITIALIZED
