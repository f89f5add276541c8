"""This module compares timings round by round, and times work in processes that use no tool."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Sequence


def bare_seconds(processes: int, setup: str, work: str) -> float:
    """Return the seconds until plain processes, which have all run ``setup``, have done ``work``."""
    code = f"{setup}\nprint(flush=True); input()\n{work}\nprint()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-u", "-c", code]
    children = [subprocess.Popen(command, **pipes) for _ in range(processes)]
    for child in children:
        child.stdout.readline()
    began = time.perf_counter()
    for child in children:
        child.stdin.write(b"\n")
        child.stdin.flush()
    for child in children:
        assert child.stdout.readline(), "The work failed."
    seconds = time.perf_counter() - began
    for child in children:
        child.communicate()
    return seconds


def ratio(above: Sequence[float], below: Sequence[float]) -> tuple[float, str]:
    """Return the median of the rounds' ratios, as a number and as a text with their range."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    median = statistics.median(ratios)
    return median, f"{median:.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
