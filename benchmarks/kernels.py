"""This module starts the fresh kernels that the benchmarks measure in."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.kernel import Kernel


@contextlib.contextmanager
def fresh_kernel(start: str, *setup: str) -> Iterator[Kernel]:
    """Start a kernel with this start method, and run the ``setup`` cells in it."""
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder), {"NBPAR_START": start}, load=False)
        try:
            for cell in setup:
                kernel.run(cell)
            yield kernel
        finally:
            # A kernel that is killed leaves the peers' workers, semaphores and folders behind.
            kernel.close(gently=not kernel.busy)
