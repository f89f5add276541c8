"""This module plays random faults on one kernel, and checks that nothing in it grows."""

import random

from support import faults

#: This is how far each figure may rise over a soak. IPython itself keeps each cell, and opens a
#: descriptor for each thread that has printed lately.
SLACK = {"MiB": 16, "descriptors": 8, "mappings": 4, "threads": 1, "children": 0}


def prepare(kernel):
    kernel.run(f"{faults.FIRST_CELL}\nnbpar.configure(workers=2);")


def play_one(kernel, rng):
    case, scenario = rng.choice(faults.CASES), rng.choice(faults.SCENARIOS)
    from_table = rng.random() < 0.6
    try:
        case.play(kernel) if from_table else scenario(kernel, case.entry, rng)
        faults.assert_recovered(kernel, rng.choice([case.entry, *faults.ENTRIES]))
    except AssertionError as error:
        raise AssertionError(case if from_table else (scenario.__name__, case.entry)) from error


def soak(kernel, count, seed, report=lambda *_: None):
    """Play ``count`` faults. The first fifth warms the kernel up; after that nothing may grow."""
    prepare(kernel)
    kernel.run("%xmode Plain")  # The default mode keeps a syntax tree of each cell that failed.
    step, readings = max(1, count // 5), []
    for number in range(1, count + 1):
        try:
            play_one(kernel, random.Random(f"{seed} {number}"))
        except AssertionError as error:
            raise AssertionError(f"fault {number} of seed {seed}") from error
        if number % step == 0:
            readings.append(now := kernel.eval("resource_usage()"))
            report(f"{number:>5} faults:", ", ".join(f"{n} {name}" for name, n in now.items()))
    for name, slack in SLACK.items():
        values = [reading[name] for reading in readings]
        assert max(values) <= values[0] + slack, f"{name} grew: {values}"
