"""These tests check the errors and options of `nbpar.apply`, and how its data travels."""

import pytest
from support import marks

pytestmark = [marks.pandas, pytest.mark.once]

FRAME = """
    import numpy as np, pandas as pd
    df = pd.DataFrame({"k": list("aabbc"), "x": [1, 2, 0, 4, 5]}, index=list("pqrst"))
    df["text"] = pd.Series(list("vwxyz"), index=df.index, dtype=object)
    def inverse(row): return 1 / int(row["x"])
"""


@pytest.fixture
def nb(nb):
    nb.run(FRAME)
    return nb


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ("df, inverse, axis=1", "row 'r' (position 2)"),
        ("df, inverse, axis=1, workers=0", "row 'r' (position 2)"),
        ("df.reset_index(), inverse, axis=1", "row 2,"),
        ("df.set_index(['k', 'x'], drop=False), inverse, axis=1", "row ('b', 0) (position 2)"),
        ("df, lambda c: 1 / (c.name != 'x')", "column 'x' (position 1)"),
        ("df.x, lambda x: 1 / x", "row 'r' (position 2)"),
        ("df.x.astype('category'), lambda x: 1 / x", "the value 0,"),
        ("df.groupby('k').x, lambda g: 1 / int(g.min())", "group 'b',"),
        ("df.groupby(['k', 'x']).text, lambda g: 1 / int(g.name[1])", "group ('b', 0),"),
    ],
)
def test_an_error_names_the_label(nb, arguments, name):
    assert (
        f"Raised on {name}" in nb.fail(f"nbpar.apply({arguments})", "ZeroDivisionError").traceback
    )


def test_a_crash_names_the_label(nb):
    cell = "nbpar.apply(df, lambda row: row.name == 's' and os._exit(1), axis=1)"
    assert "on row 's' (position 3)" in nb.fail(cell, "WorkerDied").message


@pytest.mark.parametrize(
    ("arguments", "error", "advice"),
    [
        ("inverse, df", "TypeError", "The data comes first"),
        ("[1], abs", "TypeError", "nbpar.map(function, items)"),
        ("df.x.rolling(2), sum", "TypeError", "nbpar.map(function, windows)"),
        ("df.x.set_axis(pd.to_datetime(df.x)).resample('D'), sum", "TypeError", "pd.Grouper"),
        ("df, pd.to_numeric, errors='coerce'", "ValueError", 'kwargs={"errors": ...}'),
        ("df, lambda b: b.x.sort_values(), axis=1, batch_size=3", "ValueError", "another order"),
        ("df, 'sum'", "TypeError", "second argument must be a function"),
        ("df, inverse", "KeyError", "add axis=1"),
        ("df, lambda row: row.x", "AttributeError", "add axis=1"),
        ("df, inverse, axis=2", "OptionError", "1 for each row"),
        ("df.x, abs, axis=1", "ValueError", "no meaning for a Series"),
        ("df.x, round, ndigits=1", "TypeError", 'kwargs={"ndigits": ...}'),
        ("df.x, round, args=1", "TypeError", "args=(data,)"),
        ("df, inverse, axis=1, result_typ='expand'", "TypeError", "Did you mean result_type?"),
    ],
)
def test_misuse_shows_the_right_form(nb, arguments, error, advice):
    assert advice in nb.fail(f"nbpar.apply({arguments})", error).traceback


@pytest.mark.cluster_sample
def test_arguments_and_options(nb):
    nb.run(
        """
        def scaled(row, a, *, by): return row.text * (row.x * by + a)
        expected = df.apply(scaled, axis=1, args=(1,), by=2)
        assert nbpar.apply(df, scaled, 1, (1,), {"by": 2}).equals(expected)
        assert nbpar.apply(df, lambda rows: rows.x * 2, axis=1, batch_size=2).equals(df.x.rename(None) * 2)
        draw = lambda group: np.random.rand()
        draws = [nbpar.apply(df.groupby("k").x, draw, seed=1, workers=n) for n in (0, 2)]
        assert draws[0].equals(draws[1]) and draws[0].is_unique
        collected = nbpar.apply(df, inverse, axis=1, errors="collect")
        assert type(collected["r"]) is ZeroDivisionError and collected["s"] == 0.25
        assert nbpar.apply(df[["x"]], np.sqrt).equals(df[["x"]].apply(np.sqrt))
        """
    )


def test_a_folder_resumes_and_notices_other_text(nb):
    nb.fail("nbpar.apply(df, inverse, axis=1, to='out', workers=0)", "ZeroDivisionError")
    reply = nb.run("nbpar.apply(df, inverse, axis=1, to='out', errors='collect').tolist()[3:]")
    assert reply.result == [0.25, 0.2]
    assert "already has 2 results" in reply.stderr
    nb.run("df.loc['p', 'text'] = 'other'")
    reply = nb.fail("nbpar.apply(df, inverse, axis=1, to='out')", "NbparError")
    assert "different call" in reply.message


def test_results_that_cannot_be_combined_are_kept(nb):
    nb.fail("nbpar.apply(df.groupby('k')[['x']], lambda g: g if g.name == 'a' else 7)", "TypeError")
    assert nb.eval("[sys.last_value.partial[n] for n in (1, 2)]") == [7, 7]


def test_a_change_to_a_cell_is_reported(nb):
    nb.run("tags = pd.DataFrame({'tags': [[], []], 'text': df.text.values[:2]})")
    reply = nb.run("nbpar.apply(tags, lambda row: row.tags.append(1), axis=1);")
    assert "changed their copies of `tags`" in reply.stderr
    assert not nb.run("nbpar.apply(tags, lambda row: len(row.tags), axis=1);").stderr


def test_a_map_over_a_frame_gets_a_hint(nb):
    reply = nb.run("nbpar.map(str, df)")
    assert reply.result == ["k", "x", "text"]
    assert "its column names. For its rows, use nbpar.apply(df," in reply.stderr


@marks.needs("pyarrow")
@pytest.mark.parametrize("rows", [2, 5])
def test_a_map_over_an_arrow_table_gives_every_column(nb, rows):
    nb.run(f"import pyarrow as pa; table = pa.table(dict.fromkeys('abc', range({rows})))")
    reply = nb.run("nbpar.map(len, table)")
    assert reply.result == [rows] * 3
    assert "the items of a table are its columns" in reply.stderr
    assert nb.eval("nbpar.map(lambda b: b['a'].to_pylist(), table, batch_size=2)") == [*range(rows)]


def test_a_batch_may_return_a_new_series_whatever_its_own_labels(nb):
    cell = "nbpar.map(lambda b: pd.Series(b.values), pd.Series([7, 8, 9], [2, 0, 1]), batch_size=3)"
    assert nb.eval(f"list(map(int, {cell}))") == [7, 8, 9]


def test_numpys_nan_stays_itself_and_no_other_nan_becomes_it(nb):
    nb.run(
        """
        from numpy import nan
        values = ["a", nan, float("nan")]
        column, expected = pd.Series(values, dtype=object), [False, True, False]
        assert nbpar.map(lambda x: x is nan, values) == expected
        assert nbpar.map(lambda at: column[at] is np.nan, range(3)) == expected
        assert [x is nan for x in nbpar.map(lambda x: x, values)] == expected
        assert list(nbpar.apply(column.to_frame(), lambda row: row[0] is nan, axis=1)) == expected
        for source in (list, lambda values: (value for value in values)):
            assert nbpar.map(lambda x, _: x is nan, source(values), [{}] * 3) == expected
        assert [x is nan for x, _ in nbpar.map(lambda x: (x, 1), values)] == expected
        missing = (None, nan)
        assert nbpar.map(lambda x: x in missing, values) == expected
        """
    )


@pytest.mark.full
@marks.linux
@pytest.mark.local("It measures shared memory.")
@pytest.mark.parametrize("data", ["big, size, axis=1", "big.groupby('key')[['x', 'text']], size"])
def test_no_worker_copies_the_frame(nb, data):
    reply = nb.run(
        f"""
        def size(part):
            status = open("/proc/self/status").read()
            return int(status.split("RssAnon:")[1].split()[0]) / 1024
        idle = max(nbpar.apply(df, size, axis=1))
        big = pd.DataFrame(np.ones((4000, 200))).rename(columns={{0: "x"}})
        big["key"] = np.arange(4000) % 400
        big["text"] = pd.Series([f"{{n:25000}}" for n in range(4000)], dtype=object)
        float(nbpar.apply({data}).max() - idle)
        """
    )
    assert reply.result < 50  # The text alone is 95 MiB.
    assert "copied into every worker" not in reply.stderr
