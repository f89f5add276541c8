"""These tests check that workers follow the notebook's modules as they are added or reloaded."""

import os

import pytest


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        path = tmp_path / name
        before = path.stat().st_mtime if path.exists() else 0
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        if before:  # Python's bytecode cache tells versions apart by whole seconds.
            os.utime(path, (before + 2, before + 2))

    return write


@pytest.mark.parametrize("autoreload", [False, True])
@pytest.mark.once
@pytest.mark.full
def test_workers_run_a_reloaded_module(new_kernel, write, autoreload):
    nb = new_kernel()
    write("local.py", "def f(x): return x + 1")
    nb.run("%load_ext autoreload\n%autoreload 2" if autoreload else "import importlib")
    nb.run("import local")
    assert nb.eval("nbpar.map(local.f, [1])") == [2]
    write("local.py", "def f(x): return x - 1")
    if not autoreload:
        assert "importlib.reload(local)" in nb.run("nbpar.map(local.f, [1])").stderr
        nb.run("importlib.reload(local)")
    reply = nb.run("local.f(1), nbpar.map(local.f, [1])")
    assert (reply.result, reply.stderr) == ((0, [0]), "")


def test_a_module_that_only_workers_import_is_read_again_after_an_edit(nb, write):
    for value in (1, 2):
        write("theirs.py", f"V = {value}")
        assert nb.eval("%%nbpar -n 1\nimport theirs\ntheirs.V") == [value]


@pytest.mark.local("A host has its own site-packages.")
def test_a_package_installed_mid_notebook(nb, write, tmp_path):
    write("site-packages/other.py", "")
    nb.run(f"sys.path.append({str(tmp_path / 'site-packages')!r})")
    nb.fail("%%nbpar\nimport latecomer", "ModuleNotFoundError")
    write("site-packages/latecomer.py", "V = 3")
    assert nb.eval("%%nbpar\nimport latecomer\nlatecomer.V") == [3, 3]


@pytest.mark.once
def test_attributes_that_the_code_reaches_are_sent(nb, write):
    write("config.py", "import threading\nLR = 1\nlock = threading.Lock()\nclass Opt:\n  depth = 1")
    write(
        "training.py",
        "import config\nSCALE = 1\nNONE = object()\n"
        "def step(x, default=NONE):\n  with config.lock: return config.LR, SCALE, config.Opt.depth, default is NONE, patched()\n"
        "def patched(): return 'file'",
    )
    nb.run(
        "import config, training\nconfig.LR, training.SCALE, config.Opt.depth = 2, 3, 4\ntraining.patched = lambda: 'cell'"
    )
    assert nb.eval("nbpar.map(training.step, [0])") == [(2, 3, 4, True, "cell")]
    assert nb.eval("%%nbpar -n 1\nfrom config import LR\nLR") == [2]
    assert "`config.LR`" in nb.run("%%nbpar -n 1\nconfig.LR += 5").stderr
    assert nb.eval("%%nbpar -n 1\nconfig.LR") == [2]


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@pytest.mark.once
def test_what_an_initializer_sets_in_a_module_stays(nb, write):
    write(
        "service.py",
        "model, K = None, 1\ndef load():\n  global model; model = 'loaded'\ndef use(): return model, K",
    )
    nb.run("import service\nex = nbpar.Executor(1, initializer=service.load)")
    assert nb.eval("ex.submit(service.use).result()") == ("loaded", 1)
    assert nb.eval("service.K = 2\nwith ex: got = ex.submit(service.use).result()\ngot") == (
        "loaded",
        2,
    )


def test_a_module_is_found_after_the_folder_changed(nb, write):
    write("moved/elsewhere.py", "def f(x): return x + 1")
    nb.run("os.chdir('moved')\nimport elsewhere\nos.chdir('..')")
    assert nb.eval("nbpar.map(elsewhere.f, [1])") == [2]


@pytest.mark.once
def test_a_module_that_cannot_be_imported_is_explained(nb):
    nb.run(
        "import types\nsys.modules['made'] = made = types.ModuleType('made'); made.__file__ = 'nowhere'"
    )
    assert "Modules travel by name" in nb.fail("%%nbpar\nmade", "TransferError").message


@pytest.mark.full
def test_an_import_time_variable_restarts_the_workers(new_kernel):
    nb = new_kernel()
    pids = "nbpar.spawn(lambda _: os.getpid(), workers=1)"
    first = nb.eval(f"import os\n{pids}")
    assert nb.eval(f"os.environ['PLAIN'] = '1'\n{pids}") == first
    nb.run("os.environ['PYTHONOPTIMIZE'] = '1'")
    assert nb.eval("%%nbpar -n 1\nimport sys\nsys.flags.optimize") == [1]


@pytest.mark.once
@pytest.mark.local("It is about the warm workers of the local pool.")
def test_a_module_written_since_the_last_run_is_found(nb):
    nb.run(
        """
        import importlib.util
        sys.path.insert(0, folder := os.path.abspath("later"))
        def found(_): return importlib.util.find_spec("newcomer") is not None
        before = nbpar.map(found, range(2))
        os.mkdir(folder)
        open("later/newcomer.py", "w").close()
        after = nbpar.map(found, range(2))
        sys.path.remove(folder)
        """
    )
    assert nb.eval("before, after") == ([False] * 2, [True] * 2)


@pytest.mark.once
@pytest.mark.local("It is about the warm workers of the local pool.")
@pytest.mark.full
def test_reloading_a_library_replaces_the_workers(new_kernel):
    nb = new_kernel()
    nb.run(
        """
        import colorsys, importlib, os
        pid = lambda: nbpar.map(lambda _: os.getpid(), [0])
        first, second = pid(), pid()
        importlib.reload(colorsys)
        """
    )
    assert nb.eval("first == second != pid()")


@pytest.mark.local("It is about the warm workers of the local pool.")
@pytest.mark.once
def test_reloads_that_leave_the_modules_in_their_order_are_seen(nb, tmp_path):
    for value in (1, 22):
        for name in ("left", "right"):
            (tmp_path / f"{name}.py").write_text(f"V = {value}")
        nb.run("import importlib, left, right\nimportlib.reload(left), importlib.reload(right)")
        assert nb.eval("nbpar.spawn(lambda _: left.V + right.V)") == [2 * value] * 2
    nb.run("del sys.modules['left'], sys.modules['right']")
