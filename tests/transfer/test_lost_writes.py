"""These tests check that a worker's write to its copy stays private, and earns a warning."""

import sys

import pytest
from support import marks


@pytest.mark.parametrize("size", [4, 1_000_000])
def test_a_write_is_private_warned_of_and_gone_by_the_next_cell(nb, size):
    nb.run(f"import numpy as np\ndata = np.zeros({size}); other = np.ones({size})")
    reply = nb.run("%%nbpar\ndata[-1 - rank] = other[0]\nfloat(data.sum())")
    assert reply.result == [1, 1]
    assert "changed their copies of `data`;" in reply.stderr
    assert "--out data" in reply.stderr
    reply = nb.run("%%nbpar\ndata[0] = data[0]\nfloat(data.sum())")
    assert (reply.result, reply.stderr, nb.eval("float(data.sum())")) == ([0, 0], "", 0)


@pytest.mark.parametrize(
    ("setup", "change", "name"),
    [
        ("found = []", "found.append(i)", "found"),
        ("found = [{'k': k} for k in range(300_000)]", "found.append(i)", "found"),
        ("d = {'a': {'b': 0}}", "d['a']['b'] = 1", "d"),
        ("n = 0", "global n; n += 1", "n"),
        ("class C: n = 0", "C.n += 1", "C"),
        ("class C: pass\nobj = C()", "obj.x = 1", "obj"),
    ],
)
@pytest.mark.once
def test_a_mapped_function_that_changes_a_variable_is_warned_of(nb, setup, change, name):
    nb.run(f"{setup}\ndef f(i):\n  {change}")
    for _ in range(2):
        stderr = nb.run("nbpar.map(f, range(4), quiet=True)").stderr
        assert stderr.count(f"changed their copies of `{name}`;") == 1
        assert "Return the values" in stderr


@pytest.mark.once
def test_a_changed_closure_or_bound_object_is_warned_of(nb):
    nb.run("def main():\n  seen = []\n  nbpar.map(lambda i: seen.append(i), [1])\nlog = []")
    assert "`seen`" in nb.run("main()").stderr
    assert "`log`" in nb.run("nbpar.map(log.append, [1])").stderr


@marks.torch
@marks.pandas
@pytest.mark.once
def test_reading_and_caches_cause_no_warning(nb):
    nb.run(
        """
        import functools, torch, pandas as pd
        names, model = set("abcdefgh"), torch.nn.Linear(90, 90)
        df = pd.DataFrame({"a": range(2000), "s": [str(i) for i in range(2000)]})
        cached = functools.cache(lambda x: x)
        """
    )
    cell = "%%nbpar\nmodel(torch.ones(90)); cached(1); df.groupby('s').a.sum(); df.loc[3]; names = names | {1}; pass"
    assert nb.run(cell).stderr == ""


@pytest.mark.once
def test_a_function_that_only_changes_its_items(nb):
    assert "changed its items" in nb.run("nbpar.map(lambda row: row.update(y=1), [{}, {}])").stderr
    assert nb.run("nbpar.map(lambda row: row.update(y=1) or row, [{}, {}])").stderr == ""


@pytest.mark.once
@pytest.mark.local("It is about the huge pages of a local segment.")
def test_a_write_to_the_end_of_a_large_array_is_private_and_warned_of(nb):
    nb.run("import numpy as np\ndata = np.ones(64 << 20, np.uint8)")
    reply = nb.run("nbpar.map(lambda i: data.__setitem__(-5 - i, 7), range(2));")
    if sys.platform == "linux":  # Other systems compare bytes, and their time may run out first.
        assert "changed their copies of `data`" in reply.stderr
    assert nb.eval("nbpar.map(lambda _: int(data.max()), range(2)), int(data.max())") == ([1, 1], 1)


LAZY = """
import functools
class Lazy:
    def __init__(self): self._model = self.file = self.best = self._result = None; self._cache, self._rows = {}, []
    @functools.cached_property
    def table(self): return [1]
    @property
    def model(self):
        if self._model is None: self._model = [2]
        return self._model
    def read(self, key):
        if self.file is None: self.file = [3]
        return self._cache.setdefault(key, 4)
    def add(self, row): self._rows.append(row)
    def finish(self, result): self._result = result
    def offer(self, value):
        if self.best is None or value > self.best: self.best = value
obj = {"k": [Lazy()]}
"""
SPARSE = "import scipy.sparse as sp\nhalf = sp.random({0}, {0}, 0.1, 'csr', random_state=0); obj = half @ half"


def library_case(library, *values, slow=False):
    tier = pytest.mark.libraries if slow else pytest.mark.full
    return pytest.param(*values, marks=[tier, marks.needs(library)])


@pytest.mark.once
@pytest.mark.parametrize(
    ("setup", "read", "writes"),
    [
        pytest.param(
            LAZY,
            "o = obj['k'][0]; o.table, o.model, o.read(1)",
            [f"obj['k'][0].{method}(1)" for method in ("add", "finish", "offer")],
            id="the user's class",
        ),
        library_case("pandas", "import pandas as pd\nobj = pd.Series([1.0, 2], pd.date_range('2020', periods=2))", "obj.resample('D').mean()", ["obj.name = 'a'", "obj.iloc[0] = 5"]),
        library_case("scipy", SPARSE.format(20), "obj.max()", ["obj.data[0] = 5"]),
        library_case("scipy", SPARSE.format(300), "obj.max()", ["obj.max(); obj.data[0] = 5"]),
        library_case("scipy", "import numpy as np, scipy.spatial as ss\nobj = [ss.KDTree(np.eye(3).repeat(300, 0)), 0]", "obj[0].query([1, 2, 3])", ["obj[1] = 5"]),
        library_case("numpy", "import numpy as np\nobj = [np.ones((1, 3))]", "obj[0] = np.ones(3)[None]", ["obj[0] = np.zeros(3)[None]"]),
        library_case("sklearn", "from sklearn.neighbors import KNeighborsRegressor\nrows = [[i] for i in range(20)]; obj = KNeighborsRegressor().fit(rows, range(20))", "obj.predict(rows)", ["obj.fit(rows[:9], range(9))"]),
        library_case("sklearn", "from sklearn.feature_extraction.text import CountVectorizer\nobj = CountVectorizer().fit(['aa'])", "obj.transform(['aa'])", ["obj.fit(['bb'])"]),
        library_case("networkx", "import networkx as nx\nobj = nx.path_graph(5)", "obj.degree[1], obj.edges, nx.shortest_path(obj, 0, 3)", ["obj.add_edge(0, 4)", "obj[0][1]['w'] = 2"], slow=True),
        library_case("xarray", "import xarray as xr\nobj = xr.Dataset({'a': ('t', [1.0])})", "obj['a'].mean(), obj.attrs", ["obj['b'] = obj.a", "obj.attrs['k'] = 1"], slow=True),
        library_case("PIL", "from PIL import Image\nImage.new('L', (4, 4)).save('a.png'); obj = Image.open('a.png')", "obj.getexif(), obj.getpixel((0, 0))", ["obj.putpixel((0, 0), 1)"], slow=True),
    ],
)  # fmt: skip
def test_filling_a_cache_is_not_a_write_but_a_write_is(nb, setup, read, writes):
    nb.run(setup)
    cell = "def work(_):\n  {}\nnbpar.map(work, [0], quiet=True);"
    assert "changed their copies" not in nb.run(cell.format(read)).stderr
    for write in writes:
        assert "changed their copies of `obj`" in nb.run(cell.format(write)).stderr, write
