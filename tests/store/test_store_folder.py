"""These tests check stores in folders that are cluttered, damaged, read-only, busy or old."""

import dataclasses
import functools
import itertools
import math
import os
import shutil
import sys
import types

import numpy as np
import pytest

import nbpar
from nbpar.store import digests, first_digests
from nbpar.store.folder import Folder
from nbpar.system import files

pytestmark = [
    pytest.mark.once,
    pytest.mark.local("The kernel reads the folder before any worker starts."),
]

run = functools.partial(nbpar.map, workers=0, quiet=True)
ITEMS = [{1}, {2}, {3}, {4}]


def data_size(folder):
    return sum(path.stat().st_size for path in folder.glob("*.data"))


def test_what_file_browsers_leave_does_not_count(tmp_path):
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for name in (".DS_Store", "._thing", "Thumbs.db", "desktop.ini", ".gitkeep", ".env"):
        (tmp_path / name).write_text("kept")
    with pytest.raises(nbpar.NbparError, match=r"such as '\.env'"):
        run(abs, [-1], to=tmp_path)
    (tmp_path / ".env").unlink()
    assert list(run(abs, [-1], to=tmp_path)) == [1]
    assert (tmp_path / ".DS_Store").read_text() == "kept"


DAMAGE = {
    "flipped": lambda path: path.write_bytes(bytes([(old := path.read_bytes())[0] ^ 1]) + old[1:]),
    "overwritten": lambda path: path.write_bytes(bytes(range(32))),
    "cut": lambda path: os.truncate(path, 13),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_keys_are_reported_as_damage(tmp_path, damage):
    run(sum, iter(ITEMS), to=tmp_path)
    (keys,), size = tmp_path.glob("*.items"), data_size(tmp_path)
    DAMAGE[damage](keys)
    for unprovable in (iter(ITEMS), [*ITEMS[:3], {9}]):
        with pytest.raises(nbpar.NbparError, match=f"{keys.name}, is damaged, so its 4 results"):
            run(sum, unprovable, to=tmp_path)
    with pytest.warns(UserWarning, match="is damaged, but .* the items are the same"):
        assert list(run(sum, ITEMS, to=tmp_path)) == [1, 2, 3, 4]
    assert list(run(sum, iter(ITEMS), to=tmp_path)) == [1, 2, 3, 4]

    DAMAGE[damage](keys)
    assert list(run(sum, iter(ITEMS), to=tmp_path, if_changed="resume")) == [1, 2, 3, 4]
    assert (list(run(sum, ITEMS, to=tmp_path)), data_size(tmp_path)) == ([1, 2, 3, 4], size)
    DAMAGE[damage](keys)
    assert list(run(sum, [{5}] * 4, to=tmp_path, if_changed="restart")) == [5] * 4


@pytest.fixture
def old_store(tmp_path):
    """Return a folder with the results of `math.fsum`, whose digests are those of scheme 1."""
    run(math.fsum, ITEMS, to=tmp_path)
    folder, digester = Folder.at(tmp_path, ""), first_digests.FirstDigester(split=False)
    parts = {"the function": math.fsum, "the seed": None}
    parts = {name: digester.digest(value)[:16].hex() for name, value in parts.items()}
    changes = {"scheme": 1, "items_scheme": 1, "items_checksum": [0, 0], "fingerprint": parts}
    folder.write(dataclasses.replace(folder.read(), **changes))
    next(tmp_path.glob("*.items")).write_bytes(b"".join(map(digester.key, ITEMS)))
    return tmp_path


@pytest.mark.parametrize("form", [list, iter])
def test_an_old_store_is_compared_in_its_own_way_and_then_in_the_new_one(old_store, form):
    size = data_size(old_store)
    with pytest.raises(nbpar.NbparError, match="changed: the function"):
        run(sum, form(ITEMS), to=old_store)
    with pytest.raises(nbpar.NbparError, match="item 3"):
        run(math.fsum, form([*ITEMS[:3], {9}]), to=old_store)
    for _ in range(2):
        assert list(run(math.fsum, form(ITEMS), to=old_store)) == [1, 2, 3, 4]
    with pytest.raises(nbpar.NbparError, match="item 0"):
        run(math.fsum, form([*map(frozenset, ITEMS)]), to=old_store)
    assert data_size(old_store) == size


def test_damage_to_the_keys_of_an_old_store_is_reported_too(old_store):
    (keys,) = old_store.glob("*.items")
    sound = keys.read_bytes()
    DAMAGE["flipped"](keys)
    for form in (list, iter):
        with pytest.raises(nbpar.NbparError, match="is damaged"):
            run(math.fsum, form(ITEMS), to=old_store)
    keys.write_bytes(sound[:13])
    with pytest.warns(UserWarning, match="is damaged: it is too short, so 3 results"):
        assert list(run(math.fsum, ITEMS, to=old_store)) == [1, 2, 3, 4]


#: Permissions do not bind the superuser, so a hook refuses each write as a read-only disk would.
READ_ONLY = """
import errno, nbpar, os, sys
def attempt(items, folder):
    try:
        print(list(nbpar.map(int, items, to=folder, workers=0, errors="collect", quiet=True)))
    except nbpar.NbparError as error:
        print(str(error).splitlines()[0])
def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.rename", "os.remove"):
        if "store_" in os.path.basename(os.path.dirname(str(arguments[0]))):
            raise OSError(errno.EROFS, "Read-only file system")
nbpar.map(int, "12", to="store_whole", workers=0, quiet=True)
nbpar.map(int, "1x", to="store_part", workers=0, quiet=True, errors="collect")
sys.addaudithook(refuse)
print(list(nbpar.load("store_whole")))
for items in ["1", "2"], iter("12"), "13":
    attempt(items, "store_whole")
attempt("1x", "store_part")
"""


def test_a_finished_store_works_on_a_read_only_disk(script):
    done = script(READ_ONLY)
    assert done.stdout.splitlines() == [
        *["[1, 2]"] * 3,
        "'store_whole' has 2 results from a different call. What changed: item 1.",
        "The results could not be written to 'store_part': Read-only file system.",
    ], done.stderr


def test_replacing_the_manifest_waits_for_a_reader_where_the_system_refuses(tmp_path, monkeypatch):
    tries, replace = itertools.count(1), os.replace

    def refusing(source, target):
        if next(tries) % 3:
            raise PermissionError(13, "Access is denied")
        replace(source, target)

    monkeypatch.setattr(os, "replace", refusing)
    monkeypatch.setattr(files, "_PATIENCE", 60)
    assert list(run(abs, [-1], to=tmp_path / "out")) == [1]
    shutil.rmtree(tmp_path / "out")
    monkeypatch.setattr(files, "_PATIENCE", 0)
    with pytest.raises(nbpar.NbparError, match="Access is denied"):
        run(abs, [-1], to=tmp_path / "out")


class Node:
    def __init__(self, parent, data=None):
        self.parent, self.data, self.children = parent, data, []


def children_of_one_parent(array):
    parent = Node(None, array)
    parent.children = [Node(parent) for _ in range(50)]
    return parent.children


def yield_pairs(array):
    for number in range(50):
        yield number, array


FORMS = {
    "list": lambda array: [[(number, array) for number in range(50)]],
    "repeat": lambda array: [range(50), itertools.repeat(array)],
    "expression": lambda array: [({"n": number, "x": array} for number in range(50))],
    "dict": lambda array: [dict.fromkeys(range(50), array).items()],
    "parent": lambda array: [children_of_one_parent(array)],
    "objects": lambda array: [iter(np.array(children_of_one_parent(array)))],
    "generator": lambda array: [yield_pairs(array)],
}


@pytest.mark.parametrize("form", FORMS)
def test_an_array_that_every_item_holds_is_not_digested_for_each(tmp_path, monkeypatch, form):
    calls, digest = [], first_digests.FirstDigester._array
    monkeypatch.setattr(
        first_digests.FirstDigester, "_array", lambda *both: calls.append(1) or digest(*both)
    )
    assert len(run(lambda *_: 0, *FORMS[form](np.ones(10_000)), to=tmp_path)) == 50
    assert len(calls) == (2 if form == "generator" else 1)
    with pytest.raises(nbpar.NbparError, match="item 0"):
        run(lambda *_: 0, *FORMS[form](np.zeros(10_000)), to=tmp_path)


def test_one_changed_element_of_a_refilled_array_is_noticed(tmp_path):
    def refilled(changed):
        array = np.zeros(10_000)
        for number in range(9):
            array[5_000] = number == changed
            yield array

    assert list(run(np.sum, refilled(6), to=tmp_path)) == [0] * 6 + [1, 0, 0]
    assert len(run(np.sum, [array.copy() for array in refilled(6)], to=tmp_path)) == 9
    for items in (refilled(7), (array for array in refilled(7))):
        with pytest.raises(nbpar.NbparError, match="item 6"):
            run(np.sum, items, to=tmp_path)


def test_items_may_be_nested_as_deeply_as_scheme_1_allowed():
    def deepest(kind):
        chain = None
        for depth in range(0, sys.getrecursionlimit(), 20):
            try:
                kind(split=False).key(chain)
            except RecursionError:
                return depth
            for _ in range(20):
                chain = types.SimpleNamespace(rest=chain)

    assert deepest(digests.Digester) >= deepest(first_digests.FirstDigester)
