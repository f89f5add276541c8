"""This benchmark times `%%nbpar --loop` against a plain cell, bare processes and `nbpar.map`."""

from __future__ import annotations

import statistics
from collections.abc import Callable

from kernels import Kernel, fresh_kernel
from rounds import bare_seconds, ratio
from targets import verdict

WORK = """
import random
def work(n):
    total = 0
    for i in range(n):
        total += i * i % 7
    return total
draw = random.Random(0)
sizes = [int(draw.choice([1, 1, 2, 4, 12]) * 300_000) for _ in range(64)]
"""
LOOP = "out = []\nfor n in items:\n    out.append(work(n))\n"
PLAIN = f"exec({LOOP!r})"
SPLIT = f"get_ipython().run_cell_magic('nbpar', '--loop --workers 2 --quiet', {LOOP!r})"
MAP = "out = nbpar.map(work, items, workers=2, quiet=True)"

#: Each case has a name, its items, the number of calls in one timing, and its target.
OVERHEADS = (
    ("4 empty items", "[0] * 4", 100, 1.5),
    ("200,000 empty items", "[0] * 200_000", 3, 1.5),
    ("10,000 items of about 100 us", "[2000] * 10_000", 1, 1.15),
    ("500 items of about 1 ms", "[20_000] * 500", 1, 1.15),
)
LEAST_SPEEDUP = 1.85


def timed(kernel: Kernel, statement: str, calls: int = 1) -> float:
    code = f"began = time.perf_counter()\nfor _ in range({calls}):\n    {statement}\n"
    seconds: float = kernel.eval(f"{code}time.perf_counter() - began")
    kernel.run("assert out == expected")
    return seconds / calls


def bare(processes: int) -> float:
    """Return the seconds taken by plain processes that each do an exact share of the same work."""
    return bare_seconds(processes, WORK, f"for n in sizes: work(n // {processes})")


def rounds_of(count: int, **timings: Callable[[], float]) -> dict[str, list[float]]:
    rows = [{name: take() for name, take in timings.items()} for _ in range(count)]
    return {name: [row[name] for row in rows] for name in timings}


def prepare(kernel: Kernel, items: str) -> None:
    kernel.run(f"items = {items}\nknown = {{n: work(n) for n in set(items)}}")
    kernel.run("expected = [known[n] for n in items]")


def speedup(kernel: Kernel, rounds: int) -> None:
    prepare(kernel, "sizes")
    times = rounds_of(
        rounds,
        plain=lambda: timed(kernel, PLAIN),
        split=lambda: timed(kernel, SPLIT),
        one=lambda: bare(1),
        two=lambda: bare(2),
    )
    median, text = ratio(times["plain"], times["split"])
    outcome = verdict(f"{LEAST_SPEEDUP}x", median >= LEAST_SPEEDUP)
    print(f"  64 uneven iterations, {statistics.median(times['plain']):.2f} s in a plain cell")
    print(f"    --loop with 2 workers  {text}; {outcome}")
    print(f"    two bare processes     {ratio(times['one'], times['two'])[1]}")


def overhead(kernel: Kernel, rounds: int) -> None:
    for name, items, calls, most in OVERHEADS:
        prepare(kernel, items)
        times = rounds_of(
            rounds,
            split=lambda calls=calls: timed(kernel, SPLIT, calls),
            mapped=lambda calls=calls: timed(kernel, MAP, calls),
        )
        split, mapped = (1000 * statistics.median(times[key]) for key in ("split", "mapped"))
        median, text = ratio(times["split"], times["mapped"])
        outcome = verdict(f"{most}x", median <= most)
        print(f"  {name:<28} --loop {split:6.1f} ms, map {mapped:6.1f} ms: {text}; {outcome}")


def main(start: str, rounds: int) -> None:
    print("\nloop: the speed-up of --loop, and its time as a multiple of nbpar.map's")
    setup = f"%load_ext nbpar\nimport nbpar, time\n{WORK}\nitems = [0] * 4\n{SPLIT}"
    with fresh_kernel(start, setup) as kernel:
        speedup(kernel, rounds)
        overhead(kernel, rounds)
