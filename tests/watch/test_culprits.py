"""These tests check that real runs raise no false alarm, and that a true one names its cause."""

import pytest
from support import marks

pytestmark = [pytest.mark.once, pytest.mark.local("It measures the kernel's own machine.")]

#: This is a machine with 400 MiB to spare. Only the kernel, its workers and `others` take any.
SMALL_MACHINE = """
import os, time, nbpar, numpy as np
from nbpar import system
from nbpar.runtime.monitor.monitor import MONITOR
nbpar.spawn(abs, workers=3)
others, kept, start = [500 << 20], [], nbpar.stats().total_bytes
def memory():
    ours = MONITOR.latest.processes.values() if MONITOR.latest else ()
    used = others[0] + sum(process.private_bytes for process in ours)
    return system.Memory(start + (964 << 20), used, "machine")
system.memory = memory
def hold(i):
    if not kept:
        kept.append(b"x" * (15 << 20))
    time.sleep(0.02)
    return np.ones(1 << 18)
def wait_for_a_sample():
    seen = MONITOR.latest
    while MONITOR.latest is seen:
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("step", "words"),
    [
        marks.full("kept.append(b'x' * (30 << 20))", "The notebook's own memory grew from"),
        marks.full("others[0] += 30 << 20", "The memory of other programs grew from"),
    ],
)
def test_a_small_worker_is_not_blamed(script, step, words):
    loop = f"for _ in nbpar.imap(hold, range(60), workers=3):\n    {step}; wait_for_a_sample()"
    error = script(SMALL_MACHINE + loop).stderr.partition("MemoryLimitError: ")[2]
    assert words in error
    assert "worker " not in error


def test_results_that_the_kernel_holds_are_in_its_figure(nb):
    nb.run("import numpy as np\ndef size(): return nbpar.stats().kernel.private_bytes >> 20")
    nb.run("before = size(); results = nbpar.map(np.ones, [5 << 20] * 3)")
    assert nb.eval("size() - before") == pytest.approx(120, abs=20)
    nb.run("assert sum(result.sum() for result in results)")
    assert nb.eval("size() - before") == pytest.approx(120, abs=20)
    assert nb.eval("del results; size() - before") < 20


@pytest.mark.parametrize("mode", ["r", marks.full("r+")])
def test_a_mapped_file_does_not_count_against_max_memory(nb, mode):
    nb.run(f"""
        import numpy as np
        with open("big", "wb") as file: file.truncate(300 << 20)
        data = np.memmap("big", mode={mode!r})
        def touch(_):
            if data.flags.writeable: data[::4096] = 1
            return int(data[::4096].sum())
        """)
    nb.run("""
        reading = nbpar.imap(touch, range(98), workers=1, max_memory="200MB"); next(reading)
        private = max(p.private_bytes for p in nbpar.stats().processes if p.rank == 0)
        """)
    assert nb.eval("private") < 100 << 20
    assert nb.eval("len(list(reading))") == 97
    nb.run("del data")


@pytest.mark.full
def test_the_segments_of_an_arrays_slices_are_not_a_leak(nb):
    nb.run("import numpy as np\nscans = np.ones((32, 1024, 1024))")
    cell = "%%nbpar -n 4 --loop\nscores = []\nfor scan in scans:\n  time.sleep(0.7); scores.append(scan.sum())"
    reply = nb.run(cell)
    assert "climbing" not in str(reply.messages)
    assert nb.eval("len(scores)") == 32
