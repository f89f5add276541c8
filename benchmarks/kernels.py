"""Fresh kernels to measure in."""

from __future__ import annotations

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))

from kernel import Kernel


@contextlib.contextmanager
def fresh_kernel(start: str) -> Iterator[Kernel]:
    with tempfile.TemporaryDirectory() as folder:
        kernel = Kernel(Path(folder), {"NBPAR_START": start}, load=False)
        try:
            yield kernel
        finally:
            # The peers' workers would outlive the kernel.
            for process in kernel.descendants():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
            kernel.close()
