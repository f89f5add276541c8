"""These tests check that a worker's write to its copy stays private, and earns a warning."""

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
    assert "changed their copies of `data`" in reply.stderr
    assert nb.eval("nbpar.map(lambda _: int(data.max()), range(2)), int(data.max())") == ([1, 1], 1)
