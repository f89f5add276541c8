"""These tests check that workers stay warm while useful, and that nothing outlives the kernel."""

import os
import sys

import psutil
import pytest
from support import marks, meters
from support.kernel import running, wait_until

pytestmark = pytest.mark.local("It looks at the kernel's own children.")

PIDS = "%%nbpar -n 2\nimport os\nos.getpid()"


def test_workers_are_reused_also_after_an_error(nb):
    first = nb.eval(PIDS)
    nb.fail("%%nbpar\n1 / 0", "ZeroDivisionError")
    assert nb.eval(PIDS) == first


@pytest.mark.full
def test_stop_and_idle_release_end_every_process(new_kernel):
    nb = new_kernel()
    nb.run(PIDS)
    assert "2 warm" in nb.run("%nbpar status").stdout
    assert nb.run("%nbpar stop").stdout == "Stopped 2 workers.\n"
    assert nb.descendants() == []
    nb.run(PIDS)
    nb.run("%nbpar config --idle-timeout 0.3")
    wait_until(lambda: not nb.descendants())
    assert "none running" in nb.run("%nbpar status").stdout
    assert nb.eval("import time\nnbpar.map(time.sleep, [0.6])") == [None]


def test_a_worker_killed_between_cells_is_replaced(nb):
    victim = psutil.Process(nb.eval(PIDS)[0])
    victim.kill()
    assert victim.pid not in nb.eval(PIDS)


@marks.linux
@pytest.mark.full
def test_every_helper_process_can_be_killed_between_cells(new_kernel):
    nb = new_kernel()
    workers = nb.eval(PIDS)
    for helper in reversed([p for p in nb.descendants() if p.pid not in workers]):
        before = nb.descendants()
        helper.kill()
        wait_until(lambda helper=helper: not running([helper]))
        assert nb.eval("%%nbpar -n 3\nrank") == [0, 1, 2]
    wait_until(lambda: not running(before))  # The supervisor came last, and took the rest along.


@pytest.mark.alone
@pytest.mark.full
def test_nothing_survives_a_killed_kernel(new_kernel):
    nb = new_kernel()
    shm = set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else None
    nb.run("import numpy as np, os, subprocess, sys, time\ndata = np.ones(1_000_000)")
    nb.run("nbpar.spawn(abs, workers=2)")
    bystander = nb.eval(
        "(os.fork() or time.sleep(30) or os._exit(0)) if hasattr(os, 'fork') else 0"
    )
    nb.start(
        """
        %%nbpar -n 2
        nap = "import time; time.sleep(30)"
        detach = f"import subprocess, sys; subprocess.Popen([sys.executable, '-c', {nap!r}], start_new_session=True)"
        subprocess.run([sys.executable, "-c", detach])
        print(data.sum())
        sum(range(3 * 10**9))  # This C code holds the GIL.
        """
    )
    nb.listen(lambda reply: reply.stdout.count("\n") == 2)
    family = [p for p in nb.descendants() if p.pid != bystander]
    assert len(family) >= (5 if sys.platform == "linux" else 2)
    nb.process.kill()
    try:
        wait_until(lambda: not running(family), 2)
    finally:
        if bystander:
            psutil.Process(bystander).kill()
    assert shm is None or set(os.listdir("/dev/shm")) <= shm


@marks.linux
def test_the_kernel_is_never_forked_and_nothing_listens(new_kernel):
    nb = new_kernel(load=False)
    nb.run(
        "import os\nforks = []\nos.register_at_fork(before=lambda: forks.append(1))\n%load_ext nbpar"
    )
    nb.run(PIDS)
    assert nb.eval("forks") == []
    sockets = meters.sockets_of(nb.descendants(), "all")
    assert {(c.family.name, c.laddr) for c in sockets} <= {("AF_UNIX", "")}


@marks.posix
@pytest.mark.full
def test_a_forked_copy_of_the_caller_has_its_own_workers(script):
    done = script(
        """
        import nbpar, os, sys
        pids = lambda: nbpar.spawn(lambda _: os.getpid(), workers=1)
        mine = pids()
        if not os.fork():
            sys.exit(pids() == mine)
        print(os.wait()[1], pids() == mine)
        """
    )
    assert done.stdout == "0 True\n", done.stderr


def test_imports_stay_light(script):
    done = script(
        """
        import sys, nbpar
        heavy = lambda _: sorted({"numpy", "torch", "pandas", "IPython", "matplotlib"} & set(sys.modules))
        print(heavy(0), nbpar.spawn(heavy, workers=1))
        """
    )
    assert done.stdout == "[] [[]]\n", done.stderr


@marks.torch
@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_the_template_shares_libraries_imported_after_loading(new_kernel):
    nb = new_kernel()
    nb.run("import torch\ntorch.set_num_threads(2); a = torch.rand(600, 600); a @ a;")
    cell = "%%nbpar -n 2 --threads 2\nimport psutil\n(a @ a).sum(); psutil.Process().memory_full_info().uss >> 20"
    assert max(nb.eval(cell)) < 60


@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_renewing_the_template_spares_a_worker_that_it_has_just_forked(script, tmp_path):
    (tmp_path / "slow").mkdir()
    (tmp_path / "slow/sitecustomize.py").write_text(  # The forking process exits late.
        "import os, sys, time\n"
        "def linger(code, leave=os._exit):\n"
        "  if sys._getframe(1).f_code.co_name == '_fork_all': open('lingered', 'w'); time.sleep(0.4)\n"
        "  leave(code)\n"
        "os._exit = linger"
    )
    done = script(
        """
        import os, nbpar
        context = nbpar.get_context()
        go = context.Event()
        process = context.Process(target=go.wait, args=(60,))
        process.start(); process.pid
        os.environ["OMP_SCHEDULE"] = "static"
        nbpar.map(abs, [1])
        go.set(); process.join()
        print(process.exitcode, os.path.exists("lingered"))
        """,
        PYTHONPATH=os.pathsep.join(["slow", *sys.path]),
    )
    assert done.stdout == "0 True\n", done.stderr


@marks.posix
@pytest.mark.once
def test_the_supervisor_can_hear_of_a_childs_end_after_it_has_stopped_serving(script):
    """Python reports a failed write to its wake-up pipe under a lock, and can deadlock there."""
    done = script(
        """
        import signal
        from nbpar.system.posix.supervisor import _Supervisor
        supervisor = _Supervisor("", None, None)
        supervisor.serve(kernel=-1)
        signal.raise_signal(signal.SIGCHLD)
        print("heard")
        """
    )
    assert (done.stdout, done.stderr) == ("heard\n", "")


def test_the_users_exit_handler_runs_before_the_workers_end(script):
    done = script(
        """
        import atexit, nbpar
        atexit.register(lambda: print(next(results), executor.submit(abs, -2).result()))
        executor, results = nbpar.Executor(1), nbpar.imap(abs, range(9), workers=1)
        next(results)
        """
    )
    assert done.stdout == "1 2\n", done.stderr


@pytest.mark.parametrize(
    "slow", ["()", "[functools.partial(time.sleep, 1.5)]"], ids=["idle", "sampling"]
)
def test_a_scripts_objects_can_still_use_their_libraries_at_its_exit(script, slow):
    done = script(
        f"""
        import functools, json, time, nbpar
        from nbpar.runtime.monitor.monitor import MONITOR
        MONITOR.viewers += {slow}
        class Report:
            def __del__(self, dumps=json.dumps, print=print): print(dumps([1]))
        report = Report()
        nbpar.map(time.sleep, [0.3], workers=1, quiet=True)
        """
    )
    assert done.stdout == "[1]\n", done.stderr


def test_a_folder_added_after_the_import_cannot_shadow_a_standard_module(script, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/secrets.py").touch()
    code = "import nbpar, sys\nsys.path.insert(0, 'mine')\nprint(nbpar.map(abs, [-1], workers=0))"
    assert script(code).stdout == "[1]\n"


def test_workers_end_even_if_their_last_output_cannot_be_written(script):
    done = script(
        """
        import nbpar, os, sys, time
        from nbpar.runtime.pool.local import POOL
        def work(item):
            if item:
                while not os.path.exists("go"): time.sleep(0.01)
                print("late")
                open("printed", "w").close()
                time.sleep(60)
        results = nbpar.imap(work, [0, 1], workers=1)
        next(results)
        open("go", "w").close()
        while not os.path.exists("printed"): time.sleep(0.01)
        sys.stdout.close()
        try:
            results.throw(KeyboardInterrupt)
        except ValueError:
            print("left:", len(POOL.leased), file=sys.stderr)
        """
    )
    assert "left: 0" in done.stderr
