"""Fresh kernels to measure in."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from support.kernel import Kernel


@contextlib.contextmanager
def fresh_kernel(start: str) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder), {"NBPAR_START": start}, load=False)
        try:
            yield kernel
        finally:
            # A kernel that is killed leaves the peers' workers, semaphores and folders behind.
            kernel.close(gently=not kernel.busy)
