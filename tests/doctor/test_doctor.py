"""These tests run the doctor, as a command and a magic, on machines that have the problems."""

import os
import re
import subprocess
import sys

import pytest
from support import marks
from support.kernel import PATIENCE

from nbpar import doctor, system

pytestmark = [pytest.mark.once, pytest.mark.local("The doctor examines the kernel's machine.")]


MAIN = (
    "import runpy, sys; sys.argv[1:] = ['doctor']; runpy.run_module('nbpar', run_name='__main__')"
)


def rows(report):
    """Return each subject's verdict and words, joined on one line."""
    plain = re.sub(r"\x1b\[\d+m", "", report)
    found = re.findall(r"^(ok|warning|problem) +(.{14})(.*(?:\n .*)*)", plain, re.MULTILINE)
    return {name.strip(): " ".join([verdict, *text.split()]) for verdict, name, text in found}


def examined(script, preparation="", **env):
    done = script(f"{preparation}\n{MAIN}", **env)
    found = rows(done.stdout)
    assert "widget" in found, done.stderr
    assert done.returncode == any(row.startswith("problem") for row in found.values())
    assert done.stdout.splitlines()[-1].startswith("Not ready" if done.returncode else "Ready")
    return found


def in_notebook(kernel):
    reply = kernel.run("%nbpar doctor")
    return rows(reply.stdout or reply.displays[0]["text/plain"])


def command(folder, *words):
    words = [sys.executable, *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)


def test_a_sound_machine_is_ready(tmp_path):
    done = command(tmp_path, "-m", "nbpar", "doctor")
    found = rows(done.stdout)
    assert (done.returncode, done.stderr) == (0, "")
    assert f" {system.granted_cpus()} granted" in found["CPUs"]
    assert found["round trip"].startswith("ok a function and shared data went to 2 workers")
    assert found["widget"].startswith("ok anywidget")
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_command_names_the_right_one(tmp_path):
    done = command(tmp_path, "-m", "nbpar", "docter")
    assert done.returncode == 2
    assert "{doctor}" in done.stderr


@pytest.mark.full
def test_the_magic_leaves_the_notebook_alone_and_does_not_vouch_for_a_silent_browser(nb):
    names = "sorted(name for name in globals() if not name.startswith('_'))"
    before = nb.eval(names)
    found = in_notebook(nb)
    assert found["round trip"].startswith("ok")
    assert found["browser"].startswith("warning has not drawn")
    assert nb.eval(names) == before
    assert nb.eval("nbpar.map(abs, [-1, -2])") == [1, 2]


@marks.posix
@pytest.mark.parametrize(
    ("limits", "descriptors", "trip"),
    [
        ((16, 16), "problem .* of 16 allowed .*ulimit -n", "problem .* Too many open files"),
        ((256, 256), "warning .* of 256 allowed .*ulimit -n", "ok"),
        ((256, 2048), "ok .* of 2,048 allowed", "ok"),  # A Mac has these; nbpar raises it.
    ],
)
@pytest.mark.full
def test_a_low_descriptor_limit(script, limits, descriptors, trip):
    lower = f"import resource; resource.setrlimit(resource.RLIMIT_NOFILE, {limits})"
    found = examined(script, f"{lower}; import nbpar; nbpar.configure(workers=2)")
    assert re.match(descriptors, found["descriptors"])
    assert re.match(trip, found["round trip"])


@marks.linux
def test_leaked_descriptors_are_told_from_a_low_limit(script, tmp_path):
    leak = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
leaked = [os.open("script.py", os.O_RDONLY) for _ in range(700)]
"""
    row = examined(script, leak)["descriptors"]
    assert row.startswith("warning")
    assert f"700 are files in {tmp_path}" in row
    assert "ulimit" not in row


@marks.linux
@pytest.mark.full
def test_one_cpu(script):
    found = examined(script, "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])")
    assert found["CPUs"].startswith("warning 1 granted")
    assert found["round trip"].startswith("ok")


@marks.linux
@pytest.mark.parametrize(
    ("preparation", "expected"),
    [
        ("", "64 MiB free of 64 MiB .* bus error"),
        ("open('/dev/shm/old', 'wb').write(bytes(64 << 20))", "0 B free .* locks and queues"),
    ],
)
@pytest.mark.full
def test_a_small_or_full_dev_shm(confined_script, preparation, expected):
    found = examined(confined_script, preparation)
    assert re.match(f"warning {expected}", found["/dev/shm"])
    assert found["round trip"].startswith("ok")


@pytest.mark.parametrize(("used", "verdict"), [(500, "OK"), (1500, "WARNING"), (2000, "PROBLEM")])
def test_a_container_that_is_short_of_memory(monkeypatch, used, verdict):
    monkeypatch.setattr(system, "memory", lambda: system.Memory(2 << 30, used << 20, "container"))
    finding = doctor.machine.check_memory()
    assert finding.verdict.name == verdict
    assert "of the container's 2.0 GiB" in finding.text
    assert ("--memory" in finding.remedy) == (verdict != "OK")


@pytest.mark.parametrize(
    ("flags", "verdict"), [("--workers 4 --max-procs 3", "problem"), ("--workers 0", "warning")]
)
@pytest.mark.full
def test_settings_that_are_in_the_way(nb, flags, verdict):
    nb.run(f"%nbpar config {flags}")
    row = in_notebook(nb)["processes"]
    assert row.startswith(verdict)
    nb.run(row[row.index("%nbpar config") :])
    assert in_notebook(nb)["processes"].startswith("ok")


def test_this_machine_is_examined_even_if_runs_go_to_a_cluster(script):
    elsewhere = """
import nbpar
class Cluster:
    def get_client(self): raise SystemExit("the cluster was asked")
nbpar.configure(on=Cluster())
"""
    found = examined(script, elsewhere)
    assert not [row for row in found.values() if row.startswith("problem")]


def test_a_start_method_that_does_not_exist(script):
    row = examined(script, NBPAR_START="fork")["start method"]
    assert re.match("problem .* not 'fork'. Unset NBPAR_START", row)


def test_a_file_with_a_librarys_name(nb, tmp_path):
    (tmp_path / "random.py").touch()
    (tmp_path / "helpers.py").touch()
    assert re.match(r"warning .* has random\.py A file .* Rename it", in_notebook(nb)["folder"])


def spoil_children(folder, code):
    """Return a preparation after which every new Python process runs the code first."""
    (folder / "site").mkdir()
    (folder / "site/sitecustomize.py").write_text(code)
    return f"import os; os.environ['PYTHONPATH'] = {str(folder / 'site')!r}"


def test_workers_that_die_as_they_start(script, tmp_path):
    found = examined(script, spoil_children(tmp_path, "import os; os._exit(3)"))
    assert re.match("problem WorkerDied: .* exited with code 3", found["round trip"])


def test_workers_that_never_answer_do_not_hang_the_doctor(script, tmp_path):
    stall = "import sys, time\nif 'supervisor' not in str(sys.orig_argv): time.sleep(60)"
    impatient = "import nbpar.doctor; nbpar.doctor.workers.PATIENCE = 0.5"
    found = examined(script, f"{spoil_children(tmp_path, stall)}; {impatient}")
    assert found["round trip"].startswith("problem no answer from the workers in 0.5 s")


def test_a_broken_widget_library(script, tmp_path):
    (tmp_path / "anywidget.py").write_text("raise ImportError('half installed')")
    assert re.match("problem .* half installed .* pip install", examined(script)["widget"])


def test_a_check_that_fails_does_not_stop_the_others(script):
    found = examined(script, "import platform; platform.python_version = lambda: 1 / 0")
    assert found["Python"].startswith("problem could not be checked: ZeroDivisionError")
    assert found["round trip"].startswith("ok")


@pytest.mark.full
def test_a_jupyter_in_another_environment_needs_the_extension_too(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", os.fspath(tmp_path / "user"))
    data, server = tmp_path / "env/share/jupyter", tmp_path / "env/bin/jupyter-lab"
    (data / "lab").mkdir(parents=True)
    server.parent.mkdir()
    server.write_text("import subprocess, sys; subprocess.run([sys.executable, *sys.argv[1:]])")

    def widget():
        return rows(command(tmp_path, server, "-m", "nbpar", "doctor").stdout)["widget"]

    assert widget().startswith(f"warning the Jupyter in {tmp_path / 'env'} lacks")
    for extension in ("anywidget", "@jupyter-widgets/jupyterlab-manager"):
        (data / "labextensions" / extension).mkdir(parents=True)
    assert widget().startswith("ok")
