"""These benchmarks time what a call costs when the workers are warm, with few workers and many."""

from __future__ import annotations

import contextlib
import statistics

from kernels import fresh_kernel
from rounds import ratio
from targets import verdict

from tools import TOOLS

_TIMED = """
import time
def work(i): return i + 1
def nap(i): time.sleep(0.003)
def timed(function, items):
    began, cpu = time.perf_counter(), time.process_time()
    pmap(function, items)
    return time.perf_counter() - began, time.process_time() - cpu
for _ in range(2): pmap(time.sleep, [0.3] * WORKERS)
"""
_SLEEPS, _SLEEP_SECONDS, _MANY = 6400, 0.02, 64


def warm(start: str, rounds: int) -> None:
    print("\nturns: warm calls with one item for each worker, in turns with loky")
    for workers, calls in ((4, 100), (_MANY, 10)):
        with contextlib.ExitStack() as stack:
            cells = [(f"WORKERS = {workers}", TOOLS[tool], _TIMED) for tool in ("nbpar", "loky")]
            kernels = [stack.enter_context(fresh_kernel(start, *each)) for each in cells]
            for title, function in (("trivial items", "work"), ("sleeps of 3 ms", "nap")):
                code = f"[timed({function}, range(WORKERS))[0] for _ in range({calls})]"
                turns = [
                    [statistics.median(k.eval(code)) for k in kernels] for _ in range(3 * rounds)
                ]
                ours, theirs = zip(*turns, strict=True)
                found, text = ratio(ours, theirs)
                line = f"{statistics.median(ours) * 1e3:.2f} ms, {text} loky's"
                outcome = f"; {verdict('1.0x', found <= 1)}" * (function == "work")
                print(f"  {workers} {title}: {line}{outcome}")


def sleeps(start: str, rounds: int) -> None:
    print(f"\nsleeps: {_SLEEPS:,} sleeps of {_SLEEP_SECONDS} s on {_MANY} workers")
    ideal = _SLEEPS * _SLEEP_SECONDS / _MANY
    for tool in ("nbpar", "loky"):
        with fresh_kernel(start, f"WORKERS = {_MANY}", TOOLS[tool], _TIMED) as kernel:
            call = f"timed(time.sleep, [{_SLEEP_SECONDS}] * {_SLEEPS})"
            runs = [kernel.eval(call) for _ in range(rounds)]
        seconds, cpu = map(statistics.median, zip(*runs, strict=True))
        share, each = ideal / seconds, cpu / _SLEEPS * 1e6
        line = (
            f"  {tool:<6}{share:.0%} of the ideal speed, {each:.0f} µs of the kernel's CPU an item"
        )
        if tool == "nbpar":
            line += f"; {verdict('95%', share >= 0.95)}; {verdict('60 µs', each <= 60)}"
        print(line)
