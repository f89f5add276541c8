"""These tests check that idle workers return to about their starting size, at no cost to warm calls."""

import psutil
import pytest
from support import marks
from support.kernel import wait_until

pytestmark = [pytest.mark.once, pytest.mark.local("It measures the kernel's own workers.")]

CELLS = """
    import gc, psutil
    def size(_): return os.getpid(), psutil.Process().memory_info().rss >> 20
    def leave_cycle(mib):
        cycle = [b"x" * (mib << 20)]
        cycle.append(cycle)
    def once(function, item=0): return nbpar.map(function, [item], workers=1)[0]
"""


def test_large_garbage_is_gone_before_the_next_run(nb):
    nb.run(CELLS)
    before, _, after = nb.eval("once(size), once(leave_cycle, 100), once(size)")
    assert after[0] == before[0]
    assert after[1] < before[1] + 30


@pytest.mark.full
@pytest.mark.parametrize(
    "work",
    [
        "leave_cycle, 24",
        # The block that stays is above the others, so glibc would keep them all.
        pytest.param(
            "lambda n: setattr(gc, 'kept', [b'x' * n for _ in range(500)][-1]), 60_000",
            marks=marks.linux,
        ),
    ],
    ids=["cycle", "free pages"],
)
def test_an_idle_worker_gives_back_the_rest(nb, work):
    nb.run(f"{CELLS}\n    nbpar.shutdown()")
    pid, before = nb.eval("once(size)")
    nb.run(f"once({work})")
    wait_until(lambda: psutil.Process(pid).memory_info().rss >> 20 < before + 12)


def test_small_runs_start_no_full_collection(nb):
    nb.run(CELLS + "    def collections(_): return gc.get_stats()[2]['collections']")
    counts = nb.eval("[once(collections) for _ in range(20)]")
    assert counts[-1] - counts[0] <= 2
