"""The fault checks that are too heavy for the test suite. A failure makes the exit status 1.

    python tests/soak.py                         a 3 GiB argument, then 1,000 random faults
    python tests/soak.py faults --count 200 --seed 7
    python tests/soak.py interrupts              an interrupt at every point of a call
    python tests/soak.py signals --count 500     real interrupts at random moments

NBPAR_START=spawn runs them on the portable way of starting workers.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import faults
from kernel import Kernel

#: How far each figure may rise over a soak. IPython itself keeps each cell, and opens a
#: descriptor for each thread that has printed lately.
SLACK = {"MiB": 16, "descriptors": 8, "mappings": 4, "threads": 1, "children": 0}


def prepare(kernel):
    kernel.run(f"{faults.FIRST_CELL}\nnbpar.configure(workers=2);")


def play_one(kernel, chance):
    case, scene = chance.choice(faults.CASES), chance.choice(faults.SCENES)
    from_table = chance.random() < 0.6
    try:
        case.play(kernel) if from_table else scene(kernel, case.entry, chance)
        faults.assert_recovered(kernel, chance.choice([case.entry, *faults.ENTRIES]))
    except AssertionError as error:
        raise AssertionError(case if from_table else (scene.__name__, case.entry)) from error


def soak(kernel, count, seed, report=lambda *_: None):
    """Plays ``count`` faults. The first fifth warms the kernel up; after that nothing may grow."""
    prepare(kernel)
    kernel.run("%xmode Plain")  # The default mode keeps a syntax tree of each cell that failed.
    step, readings = max(1, count // 5), []
    for number in range(1, count + 1):
        try:
            play_one(kernel, random.Random(f"{seed} {number}"))
        except AssertionError as error:
            raise AssertionError(f"fault {number} of seed {seed}") from error
        if number % step == 0:
            readings.append(now := kernel.eval("vitals()"))
            report(f"{number:>5} faults:", ", ".join(f"{n} {name}" for name, n in now.items()))
    for name, slack in SLACK.items():
        course = [reading[name] for reading in readings]
        assert max(course) <= course[0] + slack, f"{name} grew: {course}"


def huge(kernel, report):
    """Zeros take no memory until they are copied, so each direction needs 3 GiB."""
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
    """A real signal can also land between two instructions of a line, which `interrupts` skips."""
    prepare(kernel)
    for entry in (*faults.ENTRIES, "imap"):
        for number in range(count):
            chance = random.Random(f"{seed} {entry} {number}")
            faults.interrupt(kernel, entry, chance, times=chance.choice([1, 2]))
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
