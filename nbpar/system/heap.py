"""This module gives the memory that C's allocator has kept for later back to the system."""

import ctypes
import sys


def trim() -> None:
    """Give back free pages. Only glibc keeps many: it returns none that lie below a used one."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(ctypes.c_size_t(0))
