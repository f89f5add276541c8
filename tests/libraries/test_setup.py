"""These tests check `%%nbpar --setup` and `nbpar.setup`."""

import pytest

pytestmark = pytest.mark.once
NOTE = "def note(word):\n  with open('notes', 'a') as notes: print(word, os.getpid(), file=notes)"


def pids_of(word, folder):
    lines = [line.split() for line in (folder / "notes").read_text().splitlines()]
    return sorted(int(pid) for noted, pid in lines if noted == word)


@pytest.mark.local("It stops and counts the local workers.")
def test_it_runs_once_in_each_process_also_in_later_ones(nb, tmp_path):
    nb.run(f"{NOTE}\nword = 'first'")
    workers = nb.eval("nbpar.spawn(lambda _: os.getpid())")
    nb.run("%%nbpar --setup\nnote(word)")
    nb.run("word = 'changed'")
    for _ in range(2):
        assert nb.eval("nbpar.spawn(lambda _: os.getpid())") == workers
    workers += nb.eval("nbpar.shutdown()\nnbpar.spawn(lambda _: os.getpid())")
    assert pids_of("first", tmp_path) == sorted([nb.process.pid, *workers])


@pytest.mark.cluster_sample
def test_each_process_has_its_own_variables_until_the_notebook_changes_them(nb):
    nb.run(
        """
        %%nbpar --setup
        import sqlite3
        db, pid, table = sqlite3.connect(":memory:"), os.getpid(), [1]
        class Row: pass
        row = Row()
        """
    )
    nb.run(
        "def work(_): return db.execute('select 7').fetchone()[0], pid == os.getpid(), table, type(row) is Row"
    )
    assert nb.eval("nbpar.map(work, [0])") == [(7, True, [1], True)]
    assert nb.eval("type(nbpar.map(lambda _: row, [0])[0]) is Row")
    assert nb.eval("table.append(2); pid = 0\nnbpar.map(work, [0])") == [(7, False, [1, 2], True)]
    nb.run("db.close()")


@pytest.mark.local("Pools and processes stay on the kernel's machine.")
@pytest.mark.full
def test_pools_and_nested_workers_are_set_up_too(nb):
    nb.run(
        """
        import threading
        def prepare():
            global lock, pid
            lock, pid = threading.Lock(), os.getpid()
        nbpar.setup(prepare)
        def work(_): return lock.locked(), pid == os.getpid()
        with nbpar.get_context().Pool(1) as pool: got = pool.map(work, [0])
        """
    )
    nested = "nbpar.map(lambda _: nbpar.map(work, [0], workers=1), [0])[0]"
    assert nb.eval(f"got + {nested}") == [(False, True)] * 2


@pytest.mark.local("It counts the local workers.")
@pytest.mark.full
@pytest.mark.parametrize(
    "form", ["%%nbpar --setup\nnote({!r})", "def prepare(): note({!r})\nnbpar.setup(prepare)"]
)
def test_an_edited_one_replaces_the_old_and_all_can_be_cleared(nb, tmp_path, form):
    nb.run(NOTE)
    nb.run("%%nbpar --setup other\nnote('other')")
    counts = []
    for cell in (form.format("old"), form.format("new"), "%nbpar clear-setup"):
        nb.run(cell)
        nb.run("nbpar.spawn(abs)")
        status = nb.run("%nbpar status").stdout
        counts.append(
            (
                len(pids_of("old", tmp_path)),
                len(pids_of("other", tmp_path)),
                status.count("set up by"),
            )
        )
    assert counts == [(3, 3, 2), (3, 5, 2), (3, 5, 0)]
    assert len(pids_of("new", tmp_path)) == 3


@pytest.mark.local("The inner workers are on the outer one's machine.")
@pytest.mark.full
def test_one_that_starts_workers_is_not_run_by_those(nb):
    nb.run("%%nbpar --setup\nimport nbpar\nsizes = nbpar.map(abs, [-1], workers=1)")
    assert nb.eval("nbpar.map(lambda _: sizes, [0])") == [[1]]


def test_two_different_cells_both_stay(nb):
    nb.run("%%nbpar --setup\nimport math\na = math.pi")
    nb.run("%%nbpar --setup\nimport math\nb = math.e")
    assert nb.run("%nbpar status").stdout.count("set up by") == 2


def test_the_front_ends_cell_id_tells_an_edit_from_a_new_cell(nb):
    for cell_id, body in (("x", "a = 1"), ("y", "a = 2"), ("x", "b = 3")):
        nb.run(
            f"""
            get_ipython().parent_header["metadata"]["cellId"] = {cell_id!r}
            get_ipython().run_cell_magic("nbpar", "--setup", {body!r})
            """
        )
    status = nb.run("%nbpar status").stdout
    assert [body in status for body in ("a = 1", "a = 2", "b = 3")] == [False, True, True]


def test_a_failure_in_the_workers_is_shown_once_with_its_line(nb):
    nb.run("kernel = os.getpid()")
    nb.run("%%nbpar --setup\nfine = 1\nassert os.getpid() == kernel, 'elsewhere'")
    reply = nb.fail("nbpar.spawn(abs)", "AssertionError")
    assert reply.traceback.count("AssertionError: elsewhere") == 1
    assert "--> 3 assert os.getpid()" in reply.traceback
    assert "%nbpar clear-setup" in reply.traceback
    assert "elsewhere" not in reply.stderr
    nb.run("%nbpar clear-setup")
    assert nb.eval("nbpar.spawn(abs)") == [0, 1]


def test_one_that_fails_in_the_notebook_is_not_kept(nb):
    nb.fail("%%nbpar --setup\n1 / 0", "ZeroDivisionError")
    nb.run("import threading\nlock = threading.Lock()")
    assert "`lock`" in nb.fail("%%nbpar --setup\nlock.acquire()", "TransferError").message
    assert nb.eval("lock.locked(), nbpar.spawn(abs)") == (False, [0, 1])


@pytest.mark.parametrize(
    ("cell", "error", "text"),
    [
        ("%%nbpar --setup --loop\nx = 1", "UsageError", "cannot take --loop"),
        ("%%nbpar --setup\n# nothing", "UsageError", "clear-setup"),
        ("nbpar.setup(print())", "TypeError", "no parentheses"),
        ("%nbpar --setup", "UsageError", "two percent signs"),
    ],
)
def test_misuse_is_explained(nb, cell, error, text):
    assert text in nb.fail(cell, error).message
