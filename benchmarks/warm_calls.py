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
def timed(function, items):
    began, cpu = time.perf_counter(), time.process_time()
    pmap(function, items)
    return time.perf_counter() - began, time.process_time() - cpu
for _ in range(2): pmap(time.sleep, [0.3] * WORKERS)
"""
_SLEEPS, _SLEEP_SECONDS, _MANY = 6400, 0.02, 64


def warm(start: str, rounds: int) -> None:
    print("\nwarm: one trivial item for each worker, in turns with the peer")
    for workers, calls in ((4, 100), (_MANY, 10)):
        times: dict[str, list[float]] = {"nbpar": [], "loky": []}
        with contextlib.ExitStack() as stack:
            cells = {tool: (f"WORKERS = {workers}", TOOLS[tool], _TIMED) for tool in times}
            kernels = {t: stack.enter_context(fresh_kernel(start, *cells[t])) for t in times}
            for _ in range(5 * rounds):
                for tool, kernel in kernels.items():
                    found = kernel.eval(f"[timed(work, range(WORKERS))[0] for _ in range({calls})]")
                    times[tool].append(statistics.median(found))
        ours, theirs = (statistics.median(seconds) * 1e3 for seconds in times.values())
        found, text = ratio(*times.values())
        outcome = verdict("1.0x", found <= 1)
        print(f"  {workers} workers: {ours:.2f} ms, {text} loky's {theirs:.2f} ms; {outcome}")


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
