"""These tests follow the remedy that each error prints, and check that the code then works."""

import re

import pytest
from support import marks

pytestmark = pytest.mark.once

SETUP = """
    import dataclasses, functools, logging, queue, sqlite3, threading, types
    class Box: pass
    class Reader:
        def __init__(self): self._db = sqlite3.connect(":memory:")
        def one(self, _=0): return self._db.execute("select 1").fetchone()[0]
    """


def follow(message, maker):
    """Return the assignment that a message asks for, with ``maker`` in the place of its dots."""
    assignment = re.search(r": (\S+ = .*)", message)[1]
    assert "._" not in assignment
    return assignment.replace("...", maker)


@pytest.mark.parametrize(
    ("make", "use", "target", "maker"),
    [
        ("jobs = queue.Queue()", "jobs.qsize() + 1", "jobs", "queue.Queue()"),
        marks.full("out = logging.StreamHandler()", "out.level + 1", "out", "logging.StreamHandler()"),
        marks.full("r = Reader()", "r.one()", "r", "Reader()"),
        marks.full("b = Box(); b.all = {'k': [queue.Queue()]}", "b.all['k'][0].qsize() + 1", "b.all['k'][0]", "queue.Queue()"),
        marks.full("Box.jobs = queue.Queue(); b = Box()", "b.jobs.qsize() + 1", "Box.jobs", "queue.Queue()"),
        marks.full("lock = threading.Lock()", "lock.locked() + 1", "lock", ""),
        marks.full("db = sqlite3.connect('a.db'); db.execute('create table t as select 1')", "db.execute('select * from t').fetchone()[0]", "db", ""),
        marks.full("with open('f', 'wb') as f: f.write(b'\\1')\nf = open('f', 'rb')", "f.read()[0]", "f", ""),
        marks.full("log = open('log', 'wb')", "log.write(b'a')", "log", ""),
        marks.full("rows = map(abs, (i for i in [1]))", "sum(rows)", "rows", ""),
        marks.full("async def one(): return 1\nvalue = one()", "value", "value", ""),
        marks.full("async def ones(): yield 1\nrows = ones()", "sum(rows)", "rows", ""),
        pytest.param(
            "import duckdb; con = duckdb.connect()", "con.execute('select 1').fetchall()[0][0]", "con", "duckdb.connect()",
            marks=[pytest.mark.libraries, marks.needs("duckdb")],
        ),
    ],
)  # fmt: skip
def test_the_assignment_in_a_remedy_works(nb, make, use, target, maker):
    nb.run(SETUP)
    nb.run(make)
    cell = f"nbpar.map(lambda _: {use}, [0])"
    assignment = follow(nb.fail(cell, "TransferError").message, maker)
    assert assignment.startswith(f"{target} = ")
    nb.run(assignment)
    assert nb.eval(cell) == [1]


@pytest.mark.full
def test_the_remedy_of_a_set_up_cell_works(nb):
    make, cell = "import queue; jobs = queue.Queue()", "nbpar.map(lambda _: jobs.qsize(), [0])"
    magic = re.search("starts with (.*)\\.", nb.fail(f"{make}\n{cell}", "TransferError").message)[1]
    nb.run(f"{magic}\n{make}")
    assert nb.eval(cell) == [0]


LOCAL = [pytest.mark.full, pytest.mark.local("Pools and queues stay on the kernel's machine.")]


@pytest.mark.parametrize(
    "cell",
    [
        marks.full("nbpar.map(lambda pair: pair[0].qsize(), [(jobs, 1)])[0]"),
        marks.full("nbpar.map(lambda _, given=jobs: given.qsize(), [0])[0]"),
        marks.full("nbpar.map(functools.partial(lambda q, _: q.qsize(), jobs), [0])[0]"),
        pytest.param("q = ctx.Queue(); q.put({'k': jobs}); q.get()['k'].qsize()", marks=LOCAL),
        pytest.param("with ctx.Pool(1, lambda q: q.qsize(), [jobs]) as p: n = p.apply(int)\nn", marks=LOCAL),
    ],
)  # fmt: skip
def test_a_value_that_is_passed_on_is_called_by_the_users_name(nb, cell):
    nb.run(SETUP)
    nb.run("ctx, jobs = nbpar.get_context(), queue.Queue()")
    message = nb.fail(cell, "TransferError").message
    assert "--setup" not in message  # A set-up's object would still have to be sent.
    assignment = follow(message, "queue.Queue()")
    assert assignment.startswith("jobs = ")
    nb.run(assignment)
    assert nb.eval(cell) == 0


@pytest.mark.full
def test_the_remedy_for_a_closure_names_its_variable(nb):
    cell = (
        "import queue\ndef make():\n  {}\n  return lambda _: jobs.qsize()\nnbpar.map(make(), [0])"
    )
    message = nb.fail(cell.format("jobs = queue.Queue()"), "TransferError").message
    assert "mutex" not in message
    assert nb.eval(cell.format(follow(message, "queue.Queue()"))) == [0]


@pytest.mark.full
def test_the_remedy_for_a_method_looks_it_up_in_the_worker(nb):
    nb.run(SETUP)
    message = nb.fail("r = Reader()\nnbpar.map(r.one, [0])", "TransferError").message
    nb.run(follow(message, "Reader()"))
    assert nb.eval(f"nbpar.map({re.search('by passing: (.*)', message)[1]}, [0])") == [1]


@pytest.mark.full
@pytest.mark.local("Queues and locks stay on the kernel's machine.")
def test_a_value_with_no_name_is_given_none(nb):
    cell = "import threading\nq = nbpar.get_context().Queue(); q.put({}); q.get().acquire()"
    message = nb.fail(cell.format("threading.Lock()"), "TransferError").message
    assert message.startswith("The item cannot be sent")
    assert " = " not in message
    assert nb.eval(cell.format(re.search("use (.*) in its place", message)[1]))


@pytest.mark.full
@pytest.mark.parametrize(
    ("definition", "hint", "repair"),
    [
        (
            "class A:\n  def __init__(self, x): self.x = x\n  def __getattr__(self, name): return getattr(self.x, name)",
            'if name.startswith("__"): raise AttributeError(name)',
            "def find(self, name):\n  if name.startswith('__'): raise AttributeError(name)\n  return getattr(self.x, name)\nA.__getattr__ = find",
        ),
        (
            "class A:\n  def __new__(cls, x): self = super().__new__(cls); self.x = x; return self",
            "__getnewargs__",
            "A.__getnewargs__ = lambda self: (self.x,)",
        ),
        (
            "class A(dict):\n  def __init__(self, x): self.x = self[0] = x\n  def __setitem__(self, k, v): super().__setitem__(k, self.x)",
            "Give its class a __reduce__",
            "A.__reduce__ = lambda self: (A, (self.x,))",
        ),
        (
            "class A:\n  def __init__(self, x): self.x = x\n  def __setstate__(self, state): 1 / 0",
            "Check the __setstate__",
            "del A.__setstate__",
        ),
    ],
)
def test_an_object_that_fails_on_arrival_is_blamed_for_the_right_method(
    nb, definition, hint, repair
):
    nb.run(f"{definition}\na = A(1)")
    message = nb.fail("nbpar.map(lambda _: a.x, [0])", "TransferError").message
    assert hint in message
    assert ("__setstate__" in message) == ("__setstate__" in definition)
    assert nb.eval(f"{repair}\nnbpar.map(lambda _: a.x, [0])") == [1]
