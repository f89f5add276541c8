"""This module runs a suite's cases with one tool, in a fresh kernel."""

from __future__ import annotations

import queue
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
from cases import Case, Suite
from kernels import Kernel, fresh_kernel

from tools import TOOLS


class Figures(NamedTuple):
    """A case's time, and the peak growth of the machine's memory during it."""

    seconds: float
    mib: float


def used_memory() -> int:
    """Return the machine's private and shared memory, so that shared data counts once."""
    if sys.platform != "linux":
        return psutil.virtual_memory().used
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(fields[f"{name}:"]) for name in ("AnonPages", "Shmem", "PageTables")) << 10


class PeakMemory:
    """A context manager that samples the machine's memory, and records its peak growth."""

    def __enter__(self) -> PeakMemory:
        self.before = self.peak = used_memory()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample)
        self._thread.start()
        return self

    def _sample(self) -> None:
        while not self._done.wait(0.02):
            self.peak = max(self.peak, used_memory())

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        self.growth = max(self.peak, used_memory()) - self.before


def _measure_case(kernel: Kernel, case: Case, load: str) -> Figures:
    kernel.run(f"result = None\n{case.setup}".replace("\n    ", "\n") + "\ngc.collect();")
    time.sleep(0.3)
    with PeakMemory() as memory:
        began = time.perf_counter()
        if load:
            kernel.run(load)
        loading = time.perf_counter() - began
        kernel.run(
            f"times = []\nfor _ in range({case.repeats}):\n  began = time.perf_counter()\n"
            f"  result = {case.call}\n  times.append(time.perf_counter() - began)"
        )
    kernel.run(f"assert {case.check}")
    return Figures(loading + statistics.median(kernel.eval("times")), memory.growth / 2**20)


def measure(
    suite: Suite, cases: Sequence[Case], tool: str, start: str, *, scale: int = 1, workers: int = 4
) -> dict[str, Figures | str]:
    """Return each case's figures, or why it has none. Cases after a failure get a new kernel."""
    found: dict[str, Figures | str] = {}
    while waiting := [case for case in cases if case.name not in found]:
        case = waiting[0]
        with fresh_kernel(start) as kernel:
            try:
                kernel.run(f"import gc, time\n{suite.imports}\nSCALE, WORKERS = {scale}, {workers}")
                if suite.warm_up:
                    kernel.run(TOOLS[tool])
                    kernel.run(suite.warm_up)
                for case in waiting:
                    found[case.name] = _measure_case(
                        kernel, case, "" if suite.warm_up else TOOLS[tool]
                    )
            except queue.Empty:
                found[case.name] = "timed out"
            except AssertionError as error:
                found[case.name] = "failed"
                print(f"{tool} failed on {case.name}: {str(error)[-600:]}", file=sys.stderr)
            if not kernel.busy:
                kernel.attempt("close()")
    return found
