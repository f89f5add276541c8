"""These tests check the definitions and archives that cannot be copied attribute by attribute."""

import sys

import pytest
from support import marks
from support.built_definitions import CELLS, LIBRARY

pytestmark = pytest.mark.once

SLOW_TO_INSTALL = {"h5py", "jax", "msgspec", "numba"}
QUICK = {"tinylib metaclass", "zipfile and tarfile"}
ROW = "class Row(tinylib.Model):\n  size = tinylib.Field(K)\n"
STRUCTURE = "import ctypes\nclass Point(ctypes.Structure):\n  _fields_ = [('x', ctypes.c_int)]\n"


def case(kind):
    library = kind.split()[0]
    found = [] if kind in QUICK else [pytest.mark.full]
    if library == "tinylib":
        found.append(pytest.mark.local)  # A cluster's hosts do not have it installed.
    elif library not in sys.stdlib_module_names:
        found.append(marks.needs(library))
    if library in SLOW_TO_INSTALL:
        found.append(pytest.mark.libraries)
    return pytest.param(kind, marks=found)


@pytest.fixture(scope="session")
def library_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library") / "site-packages"
    folder.mkdir()
    (folder / "tinylib.py").write_text(LIBRARY)
    return str(folder)


@pytest.fixture
def notebook(nb, library_folder):
    """Return a notebook that has imported `tinylib`."""
    nb.run(f"sys.path.append({library_folder!r})\nimport pathlib, tinylib\nK = 5")
    yield nb
    nb.run(f"sys.path.remove({library_folder!r})")


@pytest.mark.parametrize("kind", [case(kind) for kind in CELLS])
def test_each_kind_gives_the_serial_answer(notebook, kind):
    notebook.run(f"import {kind.split()[0]}")
    notebook.run(CELLS[kind])
    serial = notebook.eval("[work(n) for n in range(3)]")
    for _ in ("a first run", "a run on the warm worker"):
        reply = notebook.run("nbpar.map(work, range(3), workers=1)")
        assert (reply.result, reply.stderr) == (serial, "")
    reply = notebook.run("%%nbpar --loop -n 1\ngot = []\nfor n in range(3): got.append(work(n))")
    assert "not parallel" not in reply.stderr
    assert notebook.eval("got") == serial


@pytest.mark.full
@pytest.mark.local
def test_classes_instances_and_wrappers_come_back_as_the_notebooks_own(notebook):
    notebook.run(f"{ROW}@tinylib.compiled(2)\ndef f(n): return n")
    notebook.run("def work(row): return Row, Row(), row, type(row) is Row, f")
    check = "kind is Row, type(new) is Row, type(old) is Row, same, g is f"
    notebook.run("[(kind, new, old, same, g)] = nbpar.map(work, [Row()])")
    assert notebook.eval(check) == (True,) * 5
    notebook.run(
        "with nbpar.Executor(1) as e: kind, new, old, same, g = e.submit(work, Row()).result()"
    )
    assert notebook.eval(check) == (True,) * 5


@pytest.mark.full
@pytest.mark.local
def test_a_process_and_its_queues_share_one_class(nb):
    nb.run(
        f"""{STRUCTURE}
def echo(inbox, outbox):
    point = inbox.get()
    outbox.put((type(point) is Point, Point(point.x + 1)))
context = nbpar.get_context()
inbox, outbox = context.Queue(), context.Queue()
process = context.Process(target=echo, args=(inbox, outbox))
process.start(); inbox.put(Point(1)); same, point = outbox.get(timeout=60); process.join()"""
    )
    assert nb.eval("same, type(point) is Point, point.x") == (True, True, 2)


@pytest.mark.full
def test_a_class_that_a_worker_made_comes_back_whole(nb):
    nb.run(f"%%nbpar -n 1 --out point\n{STRUCTURE}point = Point(4)")
    assert nb.eval("point[0].x, nbpar.map(lambda p: p.x, point)") == (4, [4])


@pytest.mark.full
@pytest.mark.local
def test_a_script_sends_classes_from_its_functions(script):
    done = script(
        """
        from __future__ import annotations
        import ctypes, nbpar
        def main(width):
            class Point(ctypes.Structure):
                _fields_ = [("xs", ctypes.c_int * width)]
                def size(self) -> Missing: return len(self.xs)
            print(nbpar.map(lambda point: point.size(), [Point()], workers=1))
        main(3)
        """
    )
    assert done.stdout == "[3]\n", done.stderr


@pytest.mark.full
@pytest.mark.local
def test_the_statement_that_ran_last_is_used(notebook):
    for default in (1, 2, 1):
        notebook.run(ROW.replace("K", str(default)))
        assert notebook.eval("nbpar.map(lambda _: Row.size.default, [0])") == [default]


@pytest.mark.full
@pytest.mark.local
def test_a_class_that_can_be_copied_is_not_run_again(notebook):
    notebook.run(
        """
        def load():
            with open("loads", "a") as log: return log.write("x")
        class Settings(tinylib.Model): value = load()
        """
    )
    assert notebook.eval("nbpar.map(lambda _: Settings.value, [0])") == [1]
    assert notebook.eval("pathlib.Path('loads').read_text()") == "x"


@pytest.mark.full
@pytest.mark.local
def test_a_variable_that_changed_since_the_definition_is_reported(notebook):
    notebook.run(ROW)
    call = "nbpar.map(lambda _: Row.size.default, [0])"
    message = notebook.fail(f"K = 6\n{call}", "TransferError").message
    assert "Row.size.default is 5 in the notebook, and 6 in the worker" in message
    assert "run the cell that defines it again" in message
    notebook.run(ROW)
    assert notebook.eval(call) == [6]


REFUSALS = {
    "was added later": f"{ROW}Row.extra = tinylib.Field()\nvalue = Row",
    "reads `K`, and that no longer exists": f"{ROW}del K\nvalue = Row",
    "no statement was found": "value = [type(tinylib.Model)('Bare', (tinylib.Model,), {'a': tinylib.Field()})]",
    "open for writing": "value = zipfile.ZipFile('a.zip', 'w')",
    "is a closed ZipFile": "with zipfile.ZipFile('a.zip', 'w') as value: pass",
}


@pytest.mark.full
@pytest.mark.parametrize("reason", REFUSALS)
@pytest.mark.local
def test_what_cannot_arrive_whole_is_refused(notebook, reason):
    notebook.run(f"import zipfile\n{REFUSALS[reason]}")
    assert reason in notebook.fail("nbpar.map(lambda _: repr(value), [0])", "TransferError").message


@pytest.mark.full
@marks.posix
def test_an_archive_is_found_after_a_change_of_folder_but_not_once_replaced(nb):
    nb.run(
        """
        import zipfile
        with zipfile.ZipFile("a.zip", "w") as out: out.writestr("a", "text")
        archive = zipfile.ZipFile("a.zip")
        os.mkdir("inner"); os.chdir("inner")
        """
    )
    assert nb.eval("nbpar.map(archive.read, ['a'])") == [b"text"]
    nb.run("os.remove('../a.zip'); zipfile.ZipFile('../a.zip', 'w').close()")
    assert "replaced" in nb.fail("nbpar.map(archive.read, ['a'])", "TransferError").message


@pytest.mark.full
def test_stored_results_resume_until_the_definition_changes(nb):
    call = "[p.x for p in nbpar.map(lambda n: Point(n), [1, 2], to='points')]"
    nb.run(STRUCTURE)
    assert nb.eval(call) == [1, 2]
    nb.run(f"\n{STRUCTURE}")
    assert "already has every result" in nb.run(call).stderr
    nb.run(STRUCTURE.replace("c_int", "c_double"))
    assert "Point" in nb.fail(call, "NbparError").message


@pytest.mark.full
@marks.torch
@pytest.mark.parametrize(
    "wrap", ["torch.jit.script", "torch.nn.utils.parametrizations.weight_norm"]
)
def test_stored_results_notice_new_weights(nb, wrap):
    call = "len(nbpar.map(lambda n: net(torch.ones(1)).item(), [1], to='outputs'))"
    nb.run(f"import torch\nnet = {wrap}(torch.nn.Linear(1, 1))\n{call}")
    assert "already has every result" in nb.run(f"net(torch.ones(1))\n{call}").stderr
    assert "`net`" in nb.fail(f"net.bias.data += 1\n{call}", "NbparError").message
