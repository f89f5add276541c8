"""These tests check that a failure is an exception that says where, why and what to do."""

import os
import re
import sys
import time

import pytest
from support import marks

CRASHES = [
    ("faulthandler._sigsegv()", "SIGSEGV" if sys.platform != "win32" else "exited with code 3"),
    (
        "ctypes.cast(8, ctypes.py_object).value",
        "SIGSEGV" if sys.platform != "win32" else "access violation",
    ),
    ("os._exit(3)", "exited with code 3"),
    pytest.param("os.kill(os.getpid(), 9)", "SIGKILL", marks=marks.posix),
    pytest.param(
        "subprocess.run(f'sleep 0.5; kill -9 {os.getpid()}', shell=True)",
        "SIGKILL",
        marks=marks.posix,
    ),
]


@pytest.mark.cluster_sample
@pytest.mark.parametrize(("crash", "cause"), CRASHES)
@pytest.mark.alone
def test_a_crash_names_the_item_the_cause_and_the_line(nb, crash, cause):
    nb.run("import ctypes, faulthandler, subprocess")
    cell = nb.run(f"def decode(path):\n  if path == 'scans/7':\n    {crash}\n  return path")
    number = next(
        m["content"]["execution_count"] for m in cell.messages if m["msg_type"] == "execute_input"
    )
    reply = nb.fail("nbpar.map(decode, [f'scans/{i}' for i in range(20)])", "WorkerDied")
    assert f"{cause} on item 7 ('scans/7')" in reply.message
    assert f"Last line: Cell In[{number}], line 3, in decode" in reply.message
    assert reply.stderr == ""
    partial = nb.eval("sys.last_value.partial")
    assert set(range(7)) <= partial.keys() <= set(range(20)) - {7}
    assert all(value == f"scans/{i}" for i, value in partial.items())
    assert nb.eval("nbpar.map(abs, [-1, -2])") == [1, 2]


@pytest.mark.once
def test_sys_exit_does_not_end_the_caller(nb):
    reply = nb.fail("nbpar.map(sys.exit, [3])", "WorkerDied")
    assert "sys.exit(3)" in reply.message
    assert "item 0" in reply.traceback


@pytest.mark.cluster_sample
@pytest.mark.once
def test_a_traceback_has_the_cells_lines_and_none_of_nbpars(nb):
    nb.run(
        "def inner(x):\n  return {}[x]\ndef outer(x):\n  try: inner(x)\n  except KeyError as e: raise ValueError('bad') from e"
    )
    for cell in (
        "nbpar.map(outer, ['k'])",
        "list(nbpar.imap(outer, ['k']))",
        "%%nbpar\npass\nouter('k')",
    ):
        traceback = nb.fail(cell, "ValueError").traceback
        assert "return {}[x]" in traceback
        assert "direct cause" in traceback
        assert not re.search(r"nbpar/(\w+/)*\w+\.py", traceback.replace("\\", "/"))
    assert "----> 3 outer('k')" in traceback


@pytest.mark.parametrize(
    ("definition", "check"),
    [
        (
            "class E(Exception):\n  def __init__(self, a, b):\n    super().__init__(f'{a} and {b}'); self.a = a\nmake = lambda: E(1, b=2)",
            "e.a == 1",
        ),
        (
            "class E(Exception): pass\ndef make():\n  e = E('held'); e.lock = threading.Lock(); e.n = 1; return e",
            "e.n == 1 and 'lock' in e.lock",
        ),
        (
            "class E(OSError):\n  def __init__(self, p): super().__init__(2, 'gone', p)\nmake = lambda: E('f')",
            "(e.errno, e.filename) == (2, 'f')",
        ),
        (
            "E = UnicodeDecodeError\nmake = lambda: E('utf-8', b'x', 0, 1, 'why')",
            "e.reason == 'why'",
        ),
        ("import json\nE = json.JSONDecodeError\nmake = lambda: E('m', 'doc', 1)", "e.pos == 1"),
        (
            "import subprocess\nE = subprocess.CalledProcessError\nmake = lambda: E(returncode=2, cmd='c')",
            "e.cmd == 'c'",
        ),
    ],
)
@pytest.mark.once
def test_awkward_exceptions_keep_their_type_and_message(nb, definition, check):
    nb.run(f"import threading\n{definition}\ndef f(_): raise make()")
    nb.run("[e] = nbpar.map(f, [0], errors='collect')")
    assert nb.eval(f"type(e) is E, str(e) == str(make()), {check}") == (True, True, True)


@pytest.mark.once
def test_an_exception_that_cannot_be_rebuilt_keeps_its_name_message_and_lines(nb):
    nb.run(
        "class Odd(Exception):\n  def __reduce__(self): return int, ('x',)\ndef f(_):\n  raise Odd('so odd')"
    )
    reply = nb.fail("nbpar.map(f, [0])", "Odd")
    assert reply.message == "so odd"
    assert "raise Odd('so odd')" in reply.traceback


@pytest.mark.once
def test_data_that_fails_on_arrival(nb):
    nb.run(
        "class Bad:\n  def __setstate__(self, s): raise KeyError('oops')\nbad = Bad(); bad.x = 1"
    )
    assert "KeyError: 'oops'" in nb.fail("%%nbpar\nbad", "TransferError").message
    assert "item 1" in nb.fail("nbpar.map(id, [0, bad])", "TransferError").traceback


@pytest.mark.local("It needs more ranks than the cluster has slots.")
@pytest.mark.alone
@pytest.mark.once
@pytest.mark.full
def test_identical_failures_show_once(new_kernel):
    nb = new_kernel()
    traceback = nb.fail(
        "%%nbpar -n 32\nraise ValueError('same' + ' error')", "ValueError"
    ).traceback
    assert traceback.count("same error") == 1
    assert "Raised on ranks 0-31." in traceback


@pytest.mark.alone
@pytest.mark.once
@pytest.mark.full
def test_different_failures_are_listed(nb):
    cell = "%%nbpar -n 3\nif rank == 2: 1 / 0\ntime.sleep(0.2); [][rank]"
    traceback = nb.fail(cell, "ZeroDivisionError").traceback
    assert "Raised on rank 2." in traceback
    assert "On ranks 0-1: IndexError" in traceback


@pytest.mark.local("It looks at the kernel's own children.")
@pytest.mark.alone
def test_one_rank_fails_while_the_others_wait_for_it(nb):
    pids = nb.eval("%%nbpar -n 3\nos.getpid()")
    began = time.monotonic()
    nb.fail(
        "%%nbpar -n 3\nimport threading\nif rank == 1: raise KeyError\nthreading.Event().wait(60)",
        "KeyError",
    )
    assert time.monotonic() - began < 2
    assert {p.pid for p in nb.descendants()} & set(pids) == {pids[1]}


def test_workers_that_keep_dying_on_start(script, tmp_path):
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/sitecustomize.py").write_text(
        "import os, sys\nif os.environ.get('OMP_NUM_THREADS') == '1':\n"
        "  open(os.path.dirname(__file__) + '/../tries', 'a').write('.'); sys.stderr.write('no licence\\n'); os._exit(7)"
    )
    done = script(
        "import nbpar\nnbpar.map(abs, [1])",
        PYTHONPATH=os.pathsep.join(["broken", *sys.path]),
        OMP_NUM_THREADS="2",
    )
    assert "WorkerDied: worker 0 exited with code 7 while starting.\n  no licence" in done.stderr
    assert 3 <= len((tmp_path / "tries").read_text()) <= 8


@pytest.mark.once
def test_workers_that_keep_dying_on_the_data(nb):
    nb.run("class Fatal:\n  def __reduce__(self): return os._exit, (4,)\nfatal = Fatal()")
    assert (
        "code 4 while receiving the notebook's" in nb.fail("%%nbpar\nfatal", "WorkerDied").message
    )


@pytest.mark.once
def test_a_hang_on_the_data_times_out(nb):
    nb.run("class Slow:\n  def __reduce__(self): return time.sleep, (60,)\nslow = Slow()")
    assert "while receiving" in nb.fail("%%nbpar --timeout 0.5\nslow", "TaskTimeout").message


@pytest.mark.parametrize(
    "stuck",
    [
        "time.sleep(60)",
        "sum(range(10**10))",
        "lock = threading.Lock(); lock.acquire(); lock.acquire(timeout=60)",
    ],
)
@pytest.mark.alone
def test_an_interrupt_is_prompt_and_the_next_cell_works(nb, stuck):
    nb.run("import signal, threading")
    nb.start(f"%%nbpar\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nprint(os.getpid())\n{stuck}")
    pids = {
        int(line.split()[-1])
        for line in nb.listen(lambda r: r.stdout.count("\n") == 2).stdout.splitlines()
    }
    began = time.monotonic()
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert time.monotonic() - began < 1
    assert not pids & {p.pid for p in nb.descendants()}
    assert nb.eval("%%nbpar\nrank") == [0, 1]


@pytest.mark.cluster_sample
def test_an_interrupted_map_keeps_its_finished_results(nb):
    nb.start("nbpar.map(lambda s: print(s) or time.sleep(s) or s, [0, 60], workers=1)")
    nb.listen(lambda reply: "60" in reply.stdout)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("sys.last_value.partial") == {0: 0}


@pytest.mark.parametrize(
    "call", ["input('name?')", "breakpoint()", "import pdb; pdb.set_trace(); x = 1"]
)
@pytest.mark.once
def test_the_keyboard_is_refused_with_a_way_forward(nb, call):
    assert "--workers 0" in nb.fail(f"%%nbpar\n{call}", "NbparError").message


@marks.posix
def test_a_forked_child_does_not_carry_on_as_the_worker(nb):
    nb.run(
        "def f(i):\n  pid = os.fork()\n  if pid: return os.waitpid(pid, 0)[1] >> 8\n  if i: sys.exit(i)"
    )
    assert nb.eval("nbpar.map(f, [0, 5] * 10)") == [0, 5] * 10


def test_with_no_workers_an_error_keeps_its_context_inside_an_except_block(nb):
    nb.run("""
        def fail(_):
            try: {}[1]
            except KeyError: raise ValueError
        try: 1 / 0
        except ZeroDivisionError:
            try: nbpar.map(fail, [0], workers=0)
            except ValueError as error: context = type(error.__context__).__name__
    """)
    assert nb.eval("context") == "KeyError"
