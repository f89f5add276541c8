"""This benchmark finds what the monitor and widget cost a busy run whose 4 workers each map 4 GiB.

Wall time varies by more than the target from one run to the next, so this counts CPU time: all
that the kernel uses during the run, against what the workers use. That includes the scheduler.
"""

from __future__ import annotations

import statistics

from kernels import fresh_kernel
from targets import verdict

SETUP = """
    %load_ext nbpar
    import time, numpy as np, nbpar
    data = nbpar.share(np.zeros(1 << 29))
    def work(rank):
        data[::512].sum()  # maps every page
        began, spent = time.monotonic(), time.process_time()
        while time.monotonic() - began < 15: sum(range(10_000))
        return time.process_time() - spent
    def cost():
        before = time.process_time()
        workers = sum(nbpar.spawn(work, workers=4))
        return (time.process_time() - before) / workers
    nbpar.map(time.sleep, [1.2]);  # imports the widget
"""


def main(start: str, rounds: int) -> None:
    print("\nwatching: the kernel's CPU time during a 15 s run, as a share of the workers'")
    with fresh_kernel(start, SETUP) as kernel:
        shares = [kernel.eval("cost()") for _ in range(rounds)]
    share = statistics.median(shares)
    outcome = verdict("under 2%", share < 0.02)
    print(f"  {share:.2%} ({min(shares):.2%} to {max(shares):.2%}); {outcome}")
