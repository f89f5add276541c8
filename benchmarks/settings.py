"""This benchmark measures what carrying five library settings adds to a first and a warm call."""

from __future__ import annotations

import contextlib
import statistics

from kernels import fresh_kernel
from targets import verdict

NOTEBOOK = """
import calendar, json, time, nbpar, numpy as np, pandas as pd, torch
def work(n): return torch.ones(1).item() + pd.Series([n]).sum()
def timed(function):
    began = time.perf_counter()
    nbpar.map(function, range(4), workers=4, quiet=True)
    return time.perf_counter() - began
"""
SETTINGS = """
torch.set_printoptions(precision=2)
pd.set_option("display.max_seq_items", 20)
pd.options.display.float_format = "{:.1f}".format
calendar.setfirstweekday(calendar.SUNDAY)
json.JSONEncoder.item_separator = ","
"""


def main(start: str, rounds: int) -> None:
    print("\nsettings: a notebook with torch and pandas, with five settings and with none")
    first: dict[str, list[float]] = {"": [], SETTINGS: []}
    warm: dict[str, list[float]] = {"": [], SETTINGS: []}
    for number in range(rounds):
        with contextlib.ExitStack() as stack:
            kernels = {}
            for settings in sorted(first, reverse=bool(number % 2)):
                kernels[settings] = stack.enter_context(fresh_kernel(start, NOTEBOOK + settings))
                first[settings].append(kernels[settings].eval("timed(work)"))
            for _ in range(20):
                for settings, kernel in kernels.items():
                    warm[settings] += kernel.eval("[timed(abs) for _ in range(10)]")
    plain, ours = map(statistics.median, first.values())
    outcome = verdict("1.1x", ours <= 1.1 * plain)
    print(f"  first call: {ours:.2f} s against {plain:.2f} s, {ours / plain:.2f}x; {outcome}")
    plain, ours = (statistics.median(seconds) * 1e3 for seconds in warm.values())
    outcome = verdict("0.3 ms", ours - plain <= 0.3)
    print(f"  warm call: {ours:.2f} ms against {plain:.2f} ms, {ours - plain:+.2f} ms; {outcome}")
