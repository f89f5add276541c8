"""These tests check maps that run short of memory, or are suspended. Each hog stops at 300 MiB."""

import signal
import time

import pytest
from support import marks
from support.kernel import wait_until

pytestmark = [pytest.mark.once, pytest.mark.local("It watches the kernel's own workers.")]

# An item ends when no other holds memory, so two that run together must meet the guard.
HOG = """
    import glob, psutil
    from unittest import mock
    def hog(n):
        open(mine := f"{os.getpid()}.pid", "w").close()
        held, end = b"x" * (300 << 20), time.time() + 30
        others = lambda: [f for f in glob.glob("*.pid") if f != mine and psutil.pid_exists(int(f[:-4]))]
        while (len(glob.glob("*.pid")) < 2 or others()) and time.time() < end: time.sleep(0.02)
        return n
    two_cpus = mock.patch("nbpar.system.granted_cpus", lambda: 2)
    nbpar.shutdown(); nbpar.configure(workers=None, max_memory="560MB");
"""


@pytest.mark.full
def test_a_map_goes_on_with_fewer_workers_unless_their_number_was_given(nb):
    nb.run(HOG)
    reply = nb.run("with two_cpus: results = nbpar.map(hog, range(3))")
    assert "memory ran short with 2 workers, so the run goes on with 1 worker" in reply.stderr
    assert nb.eval("results") == [0, 1, 2]
    nb.run("for name in glob.glob('*.pid'): os.remove(name)")
    nb.fail("nbpar.map(hog, range(3), workers=2)", "MemoryLimitError")


@pytest.mark.full
def test_a_map_fails_when_one_worker_does_not_fit(nb):
    nb.run(HOG + "    def hold(n): held = b'x' * (300 << 20); time.sleep(60)")
    reply = nb.fail(
        "with two_cpus: nbpar.map(hold, range(4), max_memory='280MB')", "MemoryLimitError"
    )
    assert "smaller items" in reply.message
    assert "fewer workers" not in reply.message


@pytest.mark.full
def test_a_map_starts_only_the_workers_that_have_room_for_their_copies(nb):
    nb.run(HOG + "    text = 'x' * (100 << 20)")
    nb.run("nbpar.configure(max_memory=None)")
    nb.run("little = nbpar.system.memory()._replace(limit=1 << 30, used=800 << 20)")
    reply = nb.run(
        """
        with two_cpus, mock.patch.object(nbpar.runtime.pool.local.POOL, "memory", lambda _: little):
            sizes = nbpar.map(lambda _: len(text), "ab")
        """
    )
    assert "no room for the data in 2 workers, so the run uses 1 worker" in reply.stderr
    assert nb.eval("sizes") == [100 << 20] * 2


@pytest.mark.full
def test_what_a_loop_has_dropped_does_not_count_against_its_limit(nb):
    nb.run(
        "import numpy as np\ntotal = np.zeros(1 << 20)\n"
        "def part(): time.sleep(0.03); return np.ones(1 << 20)"
    )
    nb.run("%%nbpar --loop -n 1 --max-memory 500MB\nfor _ in range(80):\n    total += part()")
    assert nb.eval("int(total[0])") == 80


@marks.posix
@pytest.mark.full
def test_time_that_is_suspended_does_not_count_against_the_timeout(nb, tmp_path):
    nb.start(
        """
        def work(n):
            open("began", "w").close()
            while not os.path.exists("go"): time.sleep(0.01)
            time.sleep(0.2)
        nbpar.map(work, [0], timeout=3)
        """
    )
    wait_until((tmp_path / "began").exists)
    processes = [nb.process, *nb.descendants()]
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    time.sleep(3.5)
    for process in processes:
        process.send_signal(signal.SIGCONT)
    (tmp_path / "go").touch()
    assert not nb.listen().error
