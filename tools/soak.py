"""This script runs the fault checks that are too heavy for the tests. It exits with 1 on a failure.

    python tools/soak.py                         a 3 GiB argument, then 1,000 random faults
    python tools/soak.py faults --count 200 --seed 7
    python tools/soak.py interrupts              an interrupt at every point of a call
    python tools/soak.py signals --count 500     real interrupts at random moments

NBPAR_START=spawn runs them on the portable way of starting workers.
"""

import argparse
import random
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from support import faults
from support.kernel import Kernel
from support.random_faults import prepare, soak


def huge(kernel, report):
    """Send 3 GiB each way. Zeros take no memory until they are copied, so 3 GiB is enough."""
    prepare(kernel)
    kernel.run(
        """
        def marked(size):
            data = np.zeros(size, np.uint8)
            data[[0, size * 3 // 4, -1]] = 1, 2, 3
            return data
        def marks(data): return len(data), data[[0, len(data) * 3 // 4, -1]].tolist()
        """
    )
    small, large = (8, [1, 2, 3]), (3 << 30, [1, 2, 3])
    for entry in faults.ENTRIES:
        there = f"by_{entry}(marks, [marked(8), marked(3 << 30)])"
        back = f"[marks(data) for data in by_{entry}(marked, [8, 3 << 30])]"
        for cell in (there, back):
            faults.expect(kernel, cell, [small, large])
            faults.assert_recovered(kernel, entry)
            faults.expect(kernel, "nbpar.stats().segment_bytes", 0)
        report(f"{entry}: 3 GiB went there and back")


def interrupts(kernel, report):
    prepare(kernel)
    for entry in (*faults.ENTRIES, "imap", "pool_imap"):
        for twice in (False, True):
            count = faults.sweep_interrupts(kernel, entry, 10**6, twice)
            report(f"{entry}: interrupted {'twice' if twice else 'once'} at {count} points")


def signals(kernel, count, seed, report):
    """Send real signals, which can also land at the instructions that `interrupts` skips."""
    prepare(kernel)
    for entry in (*faults.ENTRIES, "imap"):
        for number in range(count):
            rng = random.Random(f"{seed} {entry} {number}")
            faults.interrupt(kernel, entry, rng, times=rng.choice([1, 2]))
            faults.assert_recovered(kernel, entry)
        report(f"{entry}: interrupted {count} times")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("part", nargs="?", choices=["huge", "faults", "interrupts", "signals"])
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    given, began = parser.parse_args(), time.monotonic()

    def report(*words):
        print(f"{time.monotonic() - began:5.0f} s ", *words, flush=True)

    parts = {
        "huge": lambda kernel: huge(kernel, report),
        "faults": lambda kernel: soak(kernel, given.count, given.seed, report),
        "interrupts": lambda kernel: interrupts(kernel, report),
        "signals": lambda kernel: signals(kernel, given.count, given.seed, report),
    }
    for part in [given.part] if given.part else ["huge", "faults"]:
        with tempfile.TemporaryDirectory() as folder:
            kernel = Kernel(Path(folder))
            try:
                parts[part](kernel)
            finally:
                kernel.close()


if __name__ == "__main__":
    main()
