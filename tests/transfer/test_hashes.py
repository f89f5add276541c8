"""These tests check that code in a worker sees the notebook's hashes and the order of its sets."""

import pickle

import pytest
from support import marks

from nbpar.transfer.hashing import string_hash

pytestmark = pytest.mark.once

LABELS = """
import dataclasses, functools
from nbpar.mp.pool import Pool
labels = {f"label {n}" for n in range(30)}
def on_pool(f, items):
    with Pool(2) as pool:
        return pool.map(f, items)
"""
FORMS = {
    "map": "got = nbpar.map(work, items)",
    "pool": "got = on_pool(work, items)",
    "loop": "%%nbpar --loop\ngot = []\nfor item in items:\n    got.append(work(item))",
}


def check(nb, form):
    reply = nb.run(FORMS[form])
    assert "Warning" not in reply.stderr
    assert nb.eval("got") == nb.eval("[work(item) for item in items]")


@pytest.mark.parametrize("form", FORMS)
def test_a_captured_set_has_the_notebooks_order(nb, form):
    nb.run(
        f"""{LABELS}
class Config:
    KINDS = frozenset(labels)
config = Config()
config.groups = {{"all": (1, set(labels)), "pairs": {{(label, 1) for label in labels}}}}
items = [0, 1]
def work(_):
    sets = labels, Config.KINDS, config.groups["all"][1], config.groups["pairs"]
    return [(list(s), str(s), next(iter(s)), "label 3" in s) for s in sets]
"""
    )
    check(nb, form)


def test_a_set_has_its_order_as_an_argument_and_in_a_closure(nb):
    nb.run(f"{LABELS}\ndef listed(_, s): return list(s)\ndef enclose(s): return lambda _: list(s)")
    got = nb.eval(
        """[
        *nbpar.spawn(listed, args=(labels,), workers=1),
        *nbpar.map(functools.partial(listed, s=labels), [0]),
        *nbpar.map(enclose(labels), [0]),
        nbpar.Executor(1).submit(listed, 0, labels).result(),
    ]"""
    )
    assert got == [nb.eval("list(labels)")] * 4


@pytest.mark.local("A pipe does not cross hosts.")
def test_a_set_that_a_worker_sends_through_a_pipe_arrives_as_a_plain_set(nb):
    nb.run(
        f"""{LABELS}
from nbpar.mp.connections import pipe
here, there = pipe(duplex=False)
nbpar.map(lambda _: there.send(lambda: labels), [0])
"""
    )
    assert nb.eval("type(here.recv()()) is set")


def test_a_captured_set_still_behaves_as_a_set(nb):
    nb.run(
        f"""{LABELS}
alias = labels
def work(_):
    first, second = labels.pop(), next(iter(labels))
    labels.remove(second)
    rest = list(labels)
    labels.add("new")
    return [first, second, *rest], sorted(alias) == sorted([*rest, "new"]), labels
order = list(labels)
"""
    )
    reply = nb.run("[(got, agrees, returned)] = nbpar.map(work, [0])")
    assert "changed their copies of `alias`, `labels`" in reply.stderr
    assert nb.eval("got == order, agrees, type(returned) is set") == (True, True, True)


@pytest.mark.parametrize("form", [*FORMS][:1] + [marks.full(form) for form in [*FORMS][1:]])
def test_hash_gives_the_notebooks_value(nb, form):
    nb.run(
        f"""{LABELS}
@dataclasses.dataclass(frozen=True)
class Key:
    name: str
class Name:
    def __eq__(self, other): return other == "north"
    __hash__ = lambda self: hash("north")
table = {{Key("a"): 1, "north": 2}}
items = ["north", b"south", ("east", None, 1.5), frozenset("ab"), Key("west"), 7]
def work(item): return hash(item), table[Key("a")], table[Name()]
"""
    )
    check(nb, form)


def test_hash_is_the_notebooks_in_a_cell_in_a_module_and_as_the_function(nb):
    nb.run("open('buckets.py', 'w').write('def bucket(w): return hash(w)');")
    nb.run("import importlib; importlib.invalidate_caches(); import buckets")
    want = nb.eval("hash('north')")
    assert nb.eval("%%nbpar\nhash('north')") == [want, want]
    assert (
        nb.eval("nbpar.map(hash, ['north']) + nbpar.map(buckets.bucket, ['north'])") == [want] * 2
    )
    nb.run("import sys; del sys.modules['buckets']")


@pytest.mark.parametrize(
    "text", ["", "é", "seven b", "eight by", "日本語", "a😀", "\ud800", "x" * 300]
)
def test_the_computed_hash_is_pythons_own(text):
    own = string_hash.own_hash()
    assert own.secret is not None
    for value in (text, text.encode(errors="replace"), (text, (text, None))):
        assert own(value) == hash(value)
    assert pickle.loads(pickle.dumps(own)) is hash


def test_hash_warns_if_the_notebooks_secret_is_unknown():
    with pytest.warns(UserWarning, match="PYTHONHASHSEED"):
        string_hash.NotebookHash(None, 0, 0)("north")
