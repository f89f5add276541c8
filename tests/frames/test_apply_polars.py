"""These tests compare `nbpar.apply` with polars' `map_rows`, `map_elements` and `map_groups`."""

import pytest

pytestmark = [pytest.mark.libraries, pytest.mark.needs("polars"), pytest.mark.once]


@pytest.fixture
def nb(nb):
    nb.run(
        """
        import datetime, polars as pl
        from polars.testing import assert_frame_equal, assert_series_equal
        df = pl.DataFrame({
            "k": ["a", "b", "a", None], "x": [1, None, 0, 4], "list": [[1], [2, 3], [], None],
            "struct": [{"a": 1}, {"a": None}, None, {"a": 2}], "day": [datetime.date(2020, 1, 1)] * 4,
            "kind": pl.Series(["u", None, "v", "u"], dtype=pl.Categorical),
            "time": pl.Series([0, 1, None, 3]).cast(pl.Datetime("us", "UTC")),
        })
        """
    )
    return nb


def test_rows(nb):
    nb.run(
        """
        for frame in (df, df.head(1), pl.concat([df] * 300, rechunk=False)):
            for f in (repr, lambda row: row[:2], lambda row: row[1], lambda row: (len(row), "a")):
                assert_frame_equal(nbpar.apply(frame, f), frame.map_rows(f))
        assert nbpar.apply(df, len, axis=1, return_dtype=pl.Int8).equals(df.map_rows(len, pl.Int8))
        assert_frame_equal(nbpar.apply(df.clear(), len, return_dtype=pl.Int8), df.clear().map_rows(len, pl.Int8))
        """
    )


def test_values(nb):
    nb.run(
        """
        def describe(value): return repr(value)
        for column in [*df, df["x"].clear(), df["x"].clear(2)]:
            first = {} if column.count() else {"return_dtype": pl.String}
            for options in (first, {"skip_nulls": False, "return_dtype": pl.String}):
                expected = column.map_elements(describe, **options)
                assert_series_equal(nbpar.apply(column, describe, **options), expected)
        """
    )


def test_groups(nb):
    nb.run(
        """
        for by in ("k", ["k", "kind"]):
            for f in (lambda g: g, lambda g: g.tail(1), lambda g: g.select(pl.col("x").sum())):
                expected = df.group_by(by, maintain_order=True).map_groups(f)
                assert_frame_equal(nbpar.apply(df.group_by(by), f), expected)
        """
    )


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ("df, lambda row: 1 / (row[1] != 0)", "ZeroDivisionError", "Raised on row 2,"),
        ("df['x'], lambda x: divmod(1, x)[0]", "ZeroDivisionError", "Raised on row 2,"),
        ("df.group_by('k'), lambda g: g[int(g['k'][0] == 'b')]", "IndexError", "on group 'b',"),
        ("df.group_by('k'), len", "TypeError", "for group 'a' is of type int"),
        ("df, len, axis=0", "ValueError", "whose function gets each row"),
        ("df.lazy(), len", "TypeError", ".collect()"),
    ],
)
def test_errors(nb, arguments, error, text):
    assert text in nb.fail(f"nbpar.apply({arguments})", error).traceback


def test_batches_are_slices(nb):
    assert nb.eval("nbpar.map(lambda rows: rows['x'] * 2, df, batch_size=3)") == [2, None, 0, 8]
    assert nb.eval("pl.concat(nbpar.map(lambda rows: rows, df, batch_size=3)).equals(df)")
