"""These tests check that runaway processes cost only their cell. Every bomb here is finite."""

import time

import psutil
import pytest
from support import marks
from support.kernel import running, wait_until

pytestmark = marks.posix


# With no guard, each makes at most 255 processes, which end within 20 s. The budget is 40.
BOMBS = {
    "os.fork": ("for _ in range(7):\n  os.fork()\ntime.sleep(20); os._exit(0)", "os.fork()"),
    "swallowed errors": (
        "for _ in range(200):\n  try:\n    if not os.fork(): time.sleep(20); os._exit(0)\n  except Exception: pass",
        "os.fork()",
    ),
    "subprocess": (
        "import subprocess\nkept = [subprocess.Popen(['sleep', '20']) for _ in range(200)]",
        "Popen",
    ),
    "multiprocessing": (
        "import multiprocessing as mp\nfor _ in range(100):\n  mp.get_context('fork').Process(target=time.sleep, args=(20,)).start()",
        "Process(",
    ),
    "multiprocess": (
        "import multiprocess as mp\nfor _ in range(100):\n  mp.get_context('fork').Process(target=time.sleep, args=(20,)).start()",
        "Process(",
    ),
    "shell recursion": (
        "os.system('f() { if [ $1 -gt 0 ]; then f $(($1-1)) & f $(($1-1)) & wait; else exec sleep 20; fi; }; f 7')",
        "os.system",
    ),
    "C code": (
        "import ctypes\nlibc = ctypes.PyDLL(None)\nfor _ in range(7): libc.fork()\nlibc.sleep(20); libc._exit(0)",
        "",
    ),
    "orphans": (
        "os.system('for i in $(seq 150); do (sleep 20 &); done'); time.sleep(20)",
        "sleep",
    ),
    "detached": (
        "os.system('for i in $(seq 150); do (setsid sleep 20 &); done'); time.sleep(20)",
        "detached",
    ),
}


def assert_no_stray_processes(nb):
    """Check that only the supervisor, the template and idle workers are left.

    The kernel may also have Python's own resource tracker. Where processes are not forked by
    default, an earlier test's tqdm bar starts that.
    """
    known = nb.eval(
        """
        from multiprocessing.resource_tracker import _resource_tracker as _tracker
        from nbpar.runtime.pool.local import POOL
        [*POOL.helper_pids(), *(w.child.pid for w in POOL.idle), _tracker._pid]
        """
    )
    try:
        wait_until(lambda: {p.pid for p in nb.descendants()} <= set(known), 1)
    except AssertionError:
        pytest.fail(
            f"Left running: {[p.cmdline() for p in nb.descendants() if p.pid not in known]}"
        )


# Only Linux can keep hold of an orphan that has left its session, as a detached one has.
MARKS = {
    "multiprocess": [marks.needs("multiprocess"), pytest.mark.full],
    "detached": [marks.linux, pytest.mark.full],
    "swallowed errors": pytest.mark.full,
    "multiprocessing": pytest.mark.full,
    "shell recursion": pytest.mark.full,
}


@pytest.mark.parametrize("kind", [pytest.param(k, marks=MARKS.get(k, ())) for k in BOMBS])
@pytest.mark.alone
def test_a_bomb_is_stopped_quickly_and_completely(nb, kind):
    bomb, clue = BOMBS[kind]
    nb.run("precious = [1, 2]")
    nb.start(f"%%nbpar -n 1 --max-procs 40\nprint('lit')\n{bomb}")
    nb.listen(lambda reply: reply.stdout)
    began = time.monotonic()
    reply = nb.listen()
    took = time.monotonic() - began
    assert reply.error == "ForkBombError", reply.traceback or reply.stderr
    # Processes that all fork reach the depth and the count at about the same moment.
    assert "more than 40 processes" in reply.message or (
        kind == "os.fork" and "levels deep" in reply.message
    )
    assert clue in reply.message
    assert "└" in reply.message
    assert_no_stray_processes(nb)
    assert nb.eval("%%nbpar\nprecious") == [[1, 2]] * 2
    assert took < 2


@pytest.mark.local("It holds up the kernel's own monitor.")
@pytest.mark.once
def test_a_bomb_is_stopped_while_a_reading_of_memory_is_blocked(nb):
    nb.run(
        """
        import threading
        from nbpar.runtime.monitor.monitor import MONITOR
        unblocked = threading.Event()
        def blocked(*args, sample=MONITOR._sampler.sample, **keywords):
            open("blocked", "w").close()
            unblocked.wait(60)
            return sample(*args, **keywords)
        def bomb(_):
            while not os.path.exists("blocked"): time.sleep(0.01)
            os.system("for i in $(seq 60); do sleep 10 & done; wait")
        MONITOR._sampler.sample = blocked
        """
    )
    reply = nb.attempt("nbpar.map(bomb, [0], max_procs=20, quiet=True, timeout=30)")
    nb.run("del MONITOR._sampler.sample; unblocked.set()")
    assert reply.error == "ForkBombError"
    assert_no_stray_processes(nb)


@pytest.mark.cluster_sample
def test_a_process_over_the_budget_never_exists(nb, tmp_path):
    nb.run("import subprocess")
    cell = "%%nbpar -n 1 --max-procs 5\nfor i in range(50):\n  subprocess.Popen(['sleep', '20']); print(i)"
    reply = nb.fail(cell, "ForkBombError")
    assert reply.stdout.splitlines()[-1] == "[rank 0] 3"
    assert "4 x sleep" in reply.message
    assert ", line 3\n" in reply.message


@pytest.mark.cluster_sample
def test_the_error_names_the_line_that_started_a_bomb_after_the_worker_has_moved_on(nb):
    nb.run(
        """
        wait = "for i in $(seq 400); do [ -e go ] && break; sleep 0.05; done"
        def leave_a_bomb(_):
            os.system(f"({wait}; for i in $(seq 60); do sleep 20 & done; wait) &")
            # A worker notes its line at a call of os.kill. Signal 0 does nothing.
            os.kill(os.getpid(), 0); open("go", "w").close(); time.sleep(20)
        """
    )
    message = nb.fail("nbpar.map(leave_a_bomb, [0], max_procs=20)", "ForkBombError").message
    last, started = message.split("It last tried to start a process at")
    assert "time.sleep(20)" in last
    assert "os.system(" in started


@pytest.mark.once
def test_the_default_budget_needs_no_flag(nb):
    reply = nb.fail(f"%%nbpar -n 1\n{BOMBS['subprocess'][0]}", "ForkBombError")
    assert "--max-procs" in reply.message
    assert_no_stray_processes(nb)


def test_a_chain_of_forks_is_too_deep(nb):
    cell = "%%nbpar -n 1\nfor _ in range(20):\n  if os.fork(): os.wait(); break"
    assert "levels deep" in nb.fail(cell, "ForkBombError").message
    assert_no_stray_processes(nb)


@pytest.mark.once
@pytest.mark.full
def test_a_map_that_calls_itself(nb):
    nb.run("def again(n): return n and nbpar.map(again, [n - 1], errors='collect', retries=2)")
    assert "levels deep" in nb.fail("again(12)", "ForkBombError").message
    assert_no_stray_processes(nb)


@pytest.mark.once
@pytest.mark.full
def test_a_refusal_that_is_caught_two_levels_down_still_fails_the_cell(nb):
    nb.run(
        """
        import contextlib, subprocess
        def many(_): return len([subprocess.Popen(["sleep", "20"]) for _ in range(20)])
        def careless(_):
            with contextlib.suppress(Exception): nbpar.map(many, [0])
        """
    )
    reply = nb.fail("nbpar.map(careless, [0], max_procs=8)", "ForkBombError")
    assert "more than 8 processes" in reply.message
    assert_no_stray_processes(nb)


@pytest.mark.once
@pytest.mark.full
def test_endless_restarts_are_stopped(nb):
    reply = nb.fail("nbpar.map(os._exit, [1], retries=250, errors='collect')", "ForkBombError")
    assert "101 workers in a row died" in reply.message
    assert "exited with code 1 on item 0" in reply.message


@pytest.mark.local("It needs more ranks than the cluster has slots.")
@pytest.mark.parametrize(
    "cell", ["%%nbpar --workers 10000\nrank", "nbpar.map(abs, [1], workers=10000)"]
)
@pytest.mark.once
def test_absurd_worker_counts_are_refused_at_once(nb, cell):
    before = {p.pid for p in nb.descendants()}
    # Leasing is disabled, so that nothing starts even if the guard fails.
    nb.run("from nbpar.runtime.pool.local import POOL\nPOOL.lease = None")
    reply = nb.attempt(cell)
    nb.run("del POOL.lease")
    assert reply.error == "ForkBombError"
    assert "10,000 workers" in reply.message
    assert {p.pid for p in nb.descendants()} <= before


@pytest.mark.alone
def test_a_bomb_that_goes_off_after_its_cell(nb, tmp_path):
    script = "for i in $(seq 600); do [ -e go ] || sleep 0.05; done; for i in $(seq 100); do sleep 20 & done; wait"
    [pid] = nb.eval(
        f"%%nbpar -n 1 --max-procs 30\nimport subprocess\nsubprocess.Popen(['sh', '-c', {script!r}]).pid"
    )
    shell = psutil.Process(pid)
    (tmp_path / "go").touch()
    wait_until(lambda: not running([shell]), 2)
    assert "left by an earlier run" in nb.run("%%nbpar\nrank").stderr
    assert_no_stray_processes(nb)


@pytest.mark.once
@pytest.mark.full
def test_many_short_lived_processes_are_not_a_bomb(nb):
    cell = """
        %%nbpar --max-procs 10
        import subprocess
        subprocess.run("i=0; while [ $i -lt 700 ]; do env true; i=$((i+1)); done", shell=True)
        sum(subprocess.run("true").returncode == 0 for _ in nbpar.shard(range(1000)))
        """
    assert nb.eval(cell) == [500, 500]


@marks.torch
@pytest.mark.once
@pytest.mark.full
def test_ordinary_nesting_is_within_the_defaults(nb):
    nb.run("from torch.utils.data import DataLoader\nimport warnings")
    cell = "%%nbpar -n 4\nwarnings.simplefilter('ignore')\nint(sum(b.sum() for b in DataLoader(range(rank, 40, 4), num_workers=4)))"
    assert sum(nb.eval(cell)) == sum(range(40))
