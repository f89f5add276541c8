"""These tests check that a healthy worker exits as Python does, however its end comes."""

import psutil
import pytest
from support import marks
from support.kernel import running, wait_until

#: One file is left to Python to close, and the other is written by a handler that prints first.
MODULE = """
import atexit, os
file = None
def goodbye():
    print("saving")
    with open(f"{os.getpid()}.exit", "w") as note: note.write("bye")
def log(item):
    global file
    if file is None:
        file = open(f"{os.getpid()}.log", "a")
        atexit.register(goodbye)
    print(item, file=file)
"""
MAP = "nbpar.map(mylog.log, range(20), workers=2)\n"


@pytest.fixture
def is_saved(tmp_path):
    """Write the module, and return a function that says if all its output is on disk."""
    (tmp_path / "mylog.py").write_text(MODULE)

    def check():
        logs = list(tmp_path.glob("*.log"))
        lines = sum(len(log.read_text().split()) for log in logs)
        return lines == 20 and all(log.with_suffix(".exit").exists() for log in logs)

    return check


@pytest.mark.smoke
@pytest.mark.local("A host's workers end a moment after the call.")
def test_shutdown_returns_once_the_workers_have_saved(nb, is_saved):
    nb.run(f"sys.modules.pop('mylog', None); import mylog\n{MAP}nbpar.shutdown()")
    assert is_saved()


WAYS = {
    "idle": MAP + "nbpar.configure(idle_timeout=0.1)",
    "stale": MAP + "os.environ['OMP_SCHEDULE'] = 'static'; nbpar.map(abs, [1, 2], workers=2)",
    "replaced": "import atexit\nnbpar.map(lambda i: (mylog.log(i), atexit.register(int)), range(20))",
    "shutdown": MAP + "nbpar.shutdown()",
    "executor": "e = nbpar.Executor(2); list(e.map(mylog.log, range(20))); nbpar.shutdown()",
    "pool": "p = nbpar.get_context().Pool(1, maxtasksperchild=1); p.map(mylog.log, range(20), 10)\n"
    "p.apply(int)",
    "process": "nbpar.get_context().Process(target=lambda: [*map(mylog.log, range(20))]).start()",
}


@pytest.mark.full
@pytest.mark.once
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.local("It changes the settings of the kernel's own pool.")
def test_every_healthy_end_saves(nb, is_saved, way):
    try:
        nb.run(f"sys.modules.pop('mylog', None); import mylog\n{WAYS[way]}")
        wait_until(is_saved)
    finally:
        nb.run("os.environ.pop('OMP_SCHEDULE', None); nbpar.shutdown()")


@pytest.mark.full
@pytest.mark.once
@pytest.mark.parametrize("how", ["restart", pytest.param("kill", marks=marks.posix)])
def test_the_end_of_the_kernel_saves(new_kernel, is_saved, how):
    nb = new_kernel()
    nb.run(f"import mylog\n{MAP}")
    if how == "kill":
        nb.process.kill()
    else:
        nb.client.shutdown(restart=True)
    wait_until(is_saved)


@pytest.mark.once
def test_a_cells_exit_handler_has_its_variables(nb, tmp_path):
    nb.run(
        """
        import atexit, pathlib
        note = pathlib.Path("note")
        def save(): note.write_text(str(total))
        """
    )
    nb.run("%%nbpar -n 1\ntotal = 5\natexit.register(save);")
    wait_until(lambda: (tmp_path / "note").exists() and (tmp_path / "note").read_text() == "5")


@pytest.mark.full
@pytest.mark.once
def test_an_exit_that_never_ends_is_cut_short(script, tmp_path):
    (tmp_path / "stubborn.py").write_text(
        """if True:
        import atexit, os, subprocess, sys, threading, time
        def work(rank):
            global file
            file = open(f"{rank}.log", "w"); file.write("kept")
            if rank:
                atexit.register(time.sleep, 600)
            else:
                atexit.register(lambda: open("handled", "w").close())
                threading.Thread(target=time.sleep, args=[600]).start()
            nap = [sys.executable, "-c", "import time; time.sleep(60)"]
            return os.getpid(), subprocess.Popen(nap, start_new_session=True).pid
        """
    )
    done = script(
        """
        import nbpar, psutil, stubborn
        family = [psutil.Process(p) for pids in nbpar.spawn(stubborn.work, workers=2) for p in pids]
        nbpar.shutdown()
        print(psutil.wait_procs(family, 10)[1])
        """
    )
    assert done.stdout == "[]\n", done.stderr
    assert [(tmp_path / f"{rank}.log").read_text() for rank in range(2)] == ["kept"] * 2
    assert (tmp_path / "handled").exists()


@pytest.mark.full
@pytest.mark.once
@pytest.mark.local("It looks at the kernel's own children.")
def test_a_replaced_workers_subprocess_ends_with_it(nb):
    nb.run("import atexit, subprocess\nnbpar.map(abs, [1, 2])")
    [pid] = nb.eval(
        """
        %%nbpar -n 1
        atexit.register(int)  # This gets the worker replaced.
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], start_new_session=True).pid
        """
    )
    wait_until(lambda: not psutil.pid_exists(pid))


@marks.posix
@pytest.mark.full
@pytest.mark.local("It kills the kernel's own supervisor.")
def test_killing_the_supervisor_leaves_no_subprocess(nb):
    nb.run("import subprocess\nfrom nbpar.runtime.pool.local import POOL")
    [pids] = nb.eval(
        """
        %%nbpar -n 1
        ways = {}, {"start_new_session": True}, {"env": {}}
        [subprocess.Popen(["/bin/sleep", "60"], **way).pid for way in ways]
        """
    )
    family = list(map(psutil.Process, pids))
    psutil.Process(nb.eval("POOL.helper_pids()[0]")).kill()
    try:
        wait_until(lambda: not running(family))
    finally:
        for process in running(family):
            process.kill()


@marks.posix
@pytest.mark.once
def test_a_deleted_folder_sends_no_write_to_the_previous_one(nb, tmp_path):
    nb.run("nbpar.map(abs, [1, 2])\nos.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    try:
        nb.fail("nbpar.map(lambda name: open(name, 'w').close(), 'ab')", "FileNotFoundError")
        assert nb.eval("nbpar.map(abs, [-1, -2])") == [1, 2]
    finally:
        nb.run(f"os.chdir({str(tmp_path)!r})")
    assert list(tmp_path.iterdir()) == []
