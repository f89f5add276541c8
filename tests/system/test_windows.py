"""These tests check what Windows does its own way. Every bomb here is finite."""

import subprocess
import sys
from multiprocessing import Pipe

import psutil
import pytest
from support.kernel import PATIENCE, running, wait_until

from nbpar import system

pytestmark = [
    pytest.mark.skipif(sys.platform != "win32", reason="needs Windows"),
    pytest.mark.local("It looks at the kernel's own children."),
]


# Each lives for at most 30 s, and notes its pid first.
NAP = """
    import subprocess
    code = "import os, time; open(f'{os.getpid()}.pid', 'w').close(); time.sleep(30)"
    nap = [sys.executable, "-S", "-c", code]
    detach = lambda n: subprocess.run(
        [sys.executable, "-S", "-c", f"import subprocess; [subprocess.Popen({nap!r}) for _ in range({n})]"]
    )
"""


def nappers(folder):
    pids = {int(path.stem) for path in folder.glob("*.pid")}
    return running(p for p in psutil.process_iter() if p.pid in pids)


def test_a_channel_ends_with_its_child_though_another_process_holds_the_pipe():
    import _winapi

    from nbpar.system.handle import Handle
    from nbpar.system.windows.channel import Channel

    ours, theirs = Pipe()
    with ours, theirs, subprocess.Popen([sys.executable, "-S", "-c", ""]) as child:
        peer = Handle(_winapi.OpenProcess(_winapi.PROCESS_ALL_ACCESS, False, child.pid))
        channel = Channel(ours, peer)
        Channel(theirs).send(b"last message")
        child.wait(PATIENCE)
        assert system.wait([channel], 0) == [channel]
        assert channel.receive() == (b"last message", [])
        assert system.wait([channel], 0) == [channel]
        with pytest.raises(EOFError):
            channel.receive()


def test_stats_has_each_worker_and_no_console_host(nb):
    nb.run("nbpar.shutdown()")
    pids = nb.eval("%%nbpar\nos.getpid()")
    rows = nb.eval("[(p.rank, p.pid, p.name, p.private_bytes) for p in nbpar.stats().processes]")
    assert sorted(row[:3] for row in rows) == [(r, pid, "python.exe") for r, pid in enumerate(pids)]
    assert all(5 << 20 < row[3] < 500 << 20 for row in rows)


def test_a_process_over_the_budget_never_exists(nb, tmp_path):
    nb.run(NAP)
    cell = "%%nbpar -n 1 --max-procs 5\nfor i in range(12):\n  subprocess.Popen(nap); print(i)"
    reply = nb.fail(cell, "ForkBombError")
    assert reply.stdout.splitlines()[-1] == "[rank 0] 3"
    assert "4 x python.exe" in reply.message
    wait_until(lambda: not nappers(tmp_path), 2)
    assert nb.eval("%%nbpar\nrank") == [0, 1]


def test_processes_whose_parent_has_ended_count_against_the_budget(nb, tmp_path):
    nb.run(NAP)
    cell = "%%nbpar -n 1 --max-procs 8\nfor _ in range(4): detach(3)\ntime.sleep(10)"
    assert "more than 8 processes" in nb.fail(cell, "ForkBombError").message
    wait_until(lambda: not nappers(tmp_path), 2)


def test_a_detached_process_ends_with_a_killed_kernel(new_kernel, tmp_path):
    nb = new_kernel()
    nb.run("import sys")
    nb.run(NAP)
    nb.run("%%nbpar -n 1\ndetach(1)")
    strays = wait_until(lambda: nappers(tmp_path))
    nb.process.kill()
    wait_until(lambda: not running(strays), 2)


def test_idle_workers_do_not_hold_the_notebooks_folder(nb):
    nb.run("os.mkdir('scratch'); os.chdir('scratch'); nbpar.shutdown()")
    assert nb.eval("nbpar.spawn(lambda _: os.path.basename(os.getcwd()))") == ["scratch"] * 2
    assert nb.eval("os.chdir('..'); os.rmdir('scratch'); os.listdir()") == []


def test_output_keeps_its_letters_and_lines(nb):
    reply = nb.run(
        "%%nbpar -n 1\nimport ctypes\nprint('café 日本 🙂'); os.system('echo shell')\n"
        "crt = ctypes.CDLL('ucrtbase'); crt.puts(b'C'); crt.fflush(None);"
    )
    assert reply.stdout == "[rank 0] café 日本 🙂\n[rank 0] shell\n[rank 0] C\n"


def test_a_map_that_calls_itself_is_stopped(nb):
    nb.run("def again(n): return n and nbpar.map(again, [n - 1], errors='collect', retries=2)")
    assert "levels deep" in nb.fail("again(12)", "ForkBombError").message
    wait_until(lambda: len([p for p in nb.descendants() if "python" in p.cmdline()[0]]) <= 2)
