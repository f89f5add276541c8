"""These tests check that a folder of results is resumed only by the call that began it."""

import pytest
from support import marks

pytestmark = [
    pytest.mark.once,
    pytest.mark.local("The kernel compares the calls before any worker starts."),
]


BASE = """
import dataclasses, enum, functools, numpy as np, re
LIMIT, WEIGHTS, PATTERN = 3, np.arange(4.0), re.compile("a+")
Mode = enum.Enum("Mode", "FAST SLOW")
@dataclasses.dataclass
class Settings:
    scale: int = 2
    mode: Mode = Mode.FAST
    def apply(self, x): return x * self.scale
settings = Settings()
TABLE = [{"tags": {"a", "b", "c"}}]
@functools.lru_cache
def helper(x): return round(x, ndigits=1) + LIMIT
def work(x, extra=0):
    return settings.apply(helper(x)) + extra + int(WEIGHTS[0]) + len(TABLE) * bool(PATTERN)
items = [0, 1, 2]
"""
CALL = "list(nbpar.map(work, items, to='out', workers=0{}))"

CHANGES = {
    "LIMIT = 4": "`LIMIT`",
    "WEIGHTS[3] = 9": "`WEIGHTS`",
    "settings.scale = 3": "`settings`",
    "settings.mode = Mode.SLOW": "`settings`",
    "Settings.apply = lambda self, x: x + self.scale": "`settings`",
    "TABLE[0]['tags'].add('d')": "`TABLE`",
    "PATTERN = re.compile('b+')": "`PATTERN`",
    "def helper(x): return round(x, ndigits=2) + LIMIT": "`helper`",
    "work.__defaults__ = (1,)": "the function",
    "items = [0, 1.0, 2]": "the items (first at item 1)",
    "items = [0, 1, 2, 3]": "the number of items (4, not 3)",
    "items = iter([0, 5, 2])": "item 1",
    "items = iter([0, 1])": "the number of items (2, not 3)",
    "items = iter([0, 1, 2, 3])": "the number of items (more than 3)",
}


def test_each_change_is_refused_by_name_and_the_folder_is_kept(nb):
    expected = nb.eval(BASE + CALL.format(""))
    for change, name in CHANGES.items():
        message = nb.fail(f"{BASE}{change}\n{CALL.format('')}", "NbparError").message
        assert f" {name}.\n" in message
        assert 'if_changed="resume"' in message
    assert nb.eval(BASE + CALL.format("")) == expected


def test_comments_docstrings_and_sharing_are_not_changes(nb):
    nb.run(BASE + CALL.format(""))
    edited = BASE.replace("extra=0):\n", "extra=0):\n    'Does it.'\n\n    # Why.\n")
    shared = "TABLE, WEIGHTS = nbpar.share(TABLE), nbpar.share(WEIGHTS)\n"
    assert "already has every result" in nb.run(edited + shared + CALL.format("")).stderr


@pytest.mark.parametrize("form", ["list", "iter"])
def test_resume_keeps_the_old_results_and_restart_discards_them(nb, tmp_path, form):
    def call(items, how="raise"):
        return nb.eval(f"list(nbpar.map(work, {form}({items}), to='out', if_changed={how!r}))")

    nb.run("K = 1\ndef work(x): return x * K")
    assert call([1, 2, 3]) == [1, 2, 3]
    nb.run("K = 10")
    assert call([1, 2, 3, 4], "resume") == call([1, 2, 3, 4]) == [1, 2, 3, 40]
    assert call([1, 7], "resume") == call([1, 7]) == [1, 2]
    assert call([1, 7, 8], "resume") == [1, 2, 80]
    nb.run("K = 100\nold = nbpar.load('out')")
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert call([1, 7, 8], "restart") == [100, 700, 800]
    assert "restarted" in nb.fail("old[0]", "NbparError").message
    assert call([1, 5, 8, 9], "restart") == call([1, 5, 8, 9]) == [100, 500, 800, 900]
    assert call([1], "restart") == nb.eval("list(nbpar.load('out'))") == [100]
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    assert len(list(tmp_path.glob("out/*.items"))) == 1


def test_a_first_try_that_stored_nothing_is_simply_replaced(nb):
    nb.fail("nbpar.map(lambda x: x.typo, [1], to='out')", "AttributeError")
    assert nb.eval("list(nbpar.map(lambda x: x.real, [1], to='out'))") == [1]


def test_the_users_own_module_counts(nb, tmp_path):
    module = tmp_path / "steps_for_store.py"
    module.write_text("GAIN = 2\ndef step(x): return x * GAIN\n")
    call = "nbpar.map(lambda x: steps.step(x), [1], to='out', workers=0)"
    nb.run(f"sys.path.append(os.getcwd())\nimport importlib, steps_for_store as steps\n{call}")
    assert "`steps_for_store.GAIN`" in nb.fail(f"steps.GAIN = 3\n{call}", "NbparError").message
    module.write_text("GAIN = 2\ndef step(x): return x * GAIN + 1\n")
    failed = nb.fail(f"importlib.reload(steps)\n{call}", "NbparError")
    assert "`steps_for_store.step`" in failed.message
    nb.run("sys.path.pop(); del sys.modules['steps_for_store']")


@marks.torch
@marks.pandas
@pytest.mark.full
def test_the_fingerprint_is_the_same_in_another_process(script):
    code = (
        BASE
        + """
import nbpar, os, pandas as pd, pathlib, sqlite3, torch
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
frame = pd.DataFrame({"a": ["x", None], "b": pd.Categorical(["u", "v"]), "c": [1.0, 2.0]})
db = nbpar.per_worker(lambda: sqlite3.connect(":memory:"))
rng = np.random.default_rng()
class Data(torch.utils.data.Dataset):
    names = frozenset("abcdef")
    def __len__(self): return 2
    def __getitem__(self, i): return i
@torch.no_grad()
def step(x, path):
    return work(x), len(frame), model(torch.ones(2)).tolist(), bool(db), bool(rng), x in {"p", "q", "r"}
def call():
    nbpar.map(step, Data(), [pathlib.Path("a"), {"b", "c", "d"}], to="out", workers=0)
call()
for change in "model[0].bias.data[0] += 1", "frame.loc[1, 'a'] = 'y'":
    exec(change)
    try:
        call()
    except nbpar.NbparError as error:
        print(error)
"""
    )
    assert script(code, PYTHONHASHSEED="1").returncode == 0
    second = script("\n\n" + code, PYTHONHASHSEED="2")
    assert "already has every result" in second.stderr
    assert "changed: `model`." in second.stdout
    assert "changed: `frame` and `model`." in second.stdout
