"""This benchmark times calls that read the same large dict, beside the first such call."""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from targets import verdict

_SETUP = """
import time, nbpar
def read(i):
    time.sleep(0.002)  # This is long enough for every worker to get an item.
    return table[i][0]
def timed(pause):
    time.sleep(pause)
    began = time.perf_counter()
    assert nbpar.map(read, range(4), workers=4, quiet=True) == [0, 1, 2, 3]
    return time.perf_counter() - began
nbpar.map(time.sleep, [0.3] * 4, workers=4)
table = {i: [i, i + 1] for i in range(1_000_000)}
"""
#: Each row has a title, the cell that prepares it, the pause before each call, and its target.
_ROWS = (
    ("unchanged", "pass", 0, 0.5),
    ("pinned, a second apart", "table = nbpar.pin(table); timed(0)", 1, 0.02),
    ("pinned, with no pause", "pass", 0, 0.02),
)


def main(start: str, rounds: int) -> None:
    print("\nrepeated: a dict of a million lists, read by 4 workers in each of several calls")
    firsts, times = [], {row: list[float]() for row in _ROWS}
    for _ in range(rounds):
        with fresh_kernel(start, _SETUP) as kernel:
            firsts.append(kernel.eval("timed(0)"))
            for row, seconds in times.items():
                seconds += kernel.eval(f"{row[1]}\n[timed({row[2]}) for _ in range(4)]")
    print(f"  the first call: {(first := statistics.median(firsts)):.3f} s")
    for (title, _, _, most), seconds in times.items():
        share = (median := statistics.median(seconds)) / first
        print(f"  {title}: {median:.3f} s, {share:.3f}x; {verdict(f'{most}x', share <= most)}")
