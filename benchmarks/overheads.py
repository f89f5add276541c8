"""This benchmark measures the time that nbpar adds to a cell, and the descriptors that it opens."""

from __future__ import annotations

import statistics
import time

from kernels import fresh_kernel
from targets import verdict


def cell(start: str, rounds: int) -> None:
    print("\ncell: a warm `%%nbpar` cell that captures nothing, timed from the front end")
    for imports in ("pass", "import numpy, pandas, torch"):
        times: dict[str, list[float]] = {"": [], "%%nbpar --workers 4\n": []}
        with fresh_kernel(start, f"{imports}\n%load_ext nbpar") as kernel:
            for _ in range(100 * rounds):
                for magic, seconds in times.items():
                    began = time.perf_counter()
                    kernel.run(f"{magic}pass")
                    seconds.append(time.perf_counter() - began)
        plain, ours = (statistics.median(seconds) * 1e3 for seconds in times.values())
        print(
            f"  after `{imports}`: {ours:.1f} ms, {ours - plain:.1f} ms over a plain cell; "
            + verdict("3 ms", ours - plain <= 3)
        )


def descriptors(start: str, _rounds: int) -> None:
    print("\ndescriptors: open in the kernel and in a worker, with 4 KiB tensors sent to all")
    count = "count = lambda _: len(data) and psutil.Process().num_fds()"
    with fresh_kernel(start, f"import nbpar, psutil, torch\n{count}") as kernel:
        counts = []
        for n in (10, 10, 20_000):
            kernel.run(f"data = [torch.ones(1024) for _ in range({n})]")
            counts.append(kernel.eval("max(nbpar.spawn(count, workers=4)), count(0)")[::-1])
    outcome = verdict("equal", counts[1] == counts[2])
    print(f"  10 tensors {counts[1]}, 20,000 tensors {counts[2]}; {outcome}")
