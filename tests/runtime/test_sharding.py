"""These tests check how `nbpar.shard` divides a sequence among the ranks."""

import itertools

import pytest
from support import marks

pytestmark = pytest.mark.once


@pytest.mark.parametrize("length", [0, 2, 7])
def test_shards_cover_everything_once(nb, length):
    nb.run(
        f"""
        import numpy as np
        n = {length}
        class Squares:
            def __len__(self): return n
            def __getitem__(self, i): return i
        """
    )
    nb.run(
        """
        %%nbpar -n 3 --out parts
        inputs = range(n), list(range(n)), np.arange(n), Squares(), dict.fromkeys(range(n)), iter(range(n))
        parts = [[int(v) for v in nbpar.shard(seq)] for seq in inputs]
        """
    )
    for kind in zip(*nb.eval("parts"), strict=True):
        assert sorted(v for part in kind for v in part) == list(range(length))
        assert max(map(len, kind)) - min(map(len, kind)) <= 1


def test_shard_is_everything_outside_a_rank(nb):
    assert nb.eval("nbpar.shard([1, 2]), nbpar.map(nbpar.shard, [[1, 2]] * 2)") == (
        [1, 2],
        [[1, 2]] * 2,
    )


@pytest.mark.cluster_sample
def test_ranks_agree_on_the_order_of_a_set(nb):
    first, second = nb.eval("%%nbpar\nlist({str(i) for i in range(50)}), rank")
    assert first[0] == second[0]
    assert "sorted" in nb.fail("nbpar.shard({1, 2})", "TypeError").message


@pytest.mark.parametrize(
    "kind", ["range(11)", "dict.fromkeys(range(11))", "__import__('numpy').arange(11)"]
)
def test_shuffled_and_even_shards(nb, kind):
    def parts(options):
        return nb.eval(f"%%nbpar -n 3\n[int(i) for i in nbpar.shard({kind}, {options})]")

    first = parts("shuffle=True, seed=1")
    assert sorted(i for part in first for i in part) == list(range(11))
    assert parts("shuffle=True, seed=1") == first != parts("shuffle=True, seed=1, epoch=1")
    even = parts("shuffle=True, even=True")
    assert [len(part) for part in even] == [3] * 3
    assert len({i for part in even for i in part}) == 9


def test_an_iterator_can_be_even_but_not_shuffled(nb):
    assert nb.eval("%%nbpar\nlist(nbpar.shard(iter(range(5)), even=True))") == [[0, 2], [1, 3]]
    assert "list(items)" in nb.fail("nbpar.shard(iter([]), shuffle=True)", "TypeError").message


@pytest.mark.parametrize("items", ["np.random.permutation(64)", "random.sample(range(64), 64)"])
def test_ranks_that_shard_different_orders(nb, items):
    nb.run(f"import random, numpy as np\nsame = {items}")
    assert "shuffle=True" in nb.run(f"%%nbpar --seed 0\nlen(nbpar.shard({items}))").stderr
    assert nb.run("%%nbpar\nlen(nbpar.shard(same))").stderr == ""


def table_case(library, setup, tables, ids, *tier):
    """Return a case. ``tables`` hold the numbers in `v` as rows, which ``ids`` reads from `t`."""
    return pytest.param(setup, tables, ids, id=library, marks=[marks.needs(library), *tier])


@pytest.mark.parametrize(
    ("setup", "tables", "ids"),
    [
        table_case(
            "pyarrow",
            "import pyarrow as pa",
            "t := pa.table({'a': v, 's': pa.array(map(str, v), pa.string())}), pa.record_batch({'a': v}), t['a'], pa.array(v)",
            "getattr(t, 'columns', [t])[0].to_pylist()",
        ),
        table_case(
            "pandas",
            "import pandas as pd",
            "t := pd.DataFrame({'a': v}, v), t.a",
            "t.index",
            pytest.mark.full,
        ),
        table_case(
            "scipy",
            "import scipy.sparse as sp",
            "*(kind(np.c_[v + 1, v * 0, v % 2]).asformat(f) for kind in (sp.csr_array, sp.csr_matrix) for f in 'csr csc coo lil dok dia bsr'.split()),",
            "t.toarray()[:, 0] - 1",
            pytest.mark.full,
        ),
        table_case(
            "datasets",
            "import datasets",
            "t := datasets.Dataset.from_dict({'a': v}), t.with_format('numpy')",
            "[row['a'] for row in t]",
            pytest.mark.full,
            marks.pandas,
        ),
        table_case(
            "polars",
            "import polars as pl",
            "t := pl.DataFrame({'a': v, 'b': 1}), t['a']",
            "pl.DataFrame(t)['a']",
            pytest.mark.libraries,
        ),
        table_case(
            "xarray",
            "import xarray as xr",
            "t := xr.Dataset({'mask': ('x', [1, 0]), 'a': (('t', 'x'), np.c_[v, v])}, {'x': [5, 6], 't': v}), t.a",
            "t.t.values",
            pytest.mark.libraries,
            marks.pandas,
        ),
    ],
)
def test_a_tables_shard_is_a_table_of_its_type(nb, setup, tables, ids):
    nb.run(
        f"""
        import numpy as np; {setup}
        def make(v): return ({tables})
        def read(t): return [int(i) for i in {ids}]
        def cut(_, n, options):
            pairs = [(table, nbpar.shard(table, **options)) for table in make(np.arange(n))]
            assert all(type(part) is type(table) for table, part in pairs)
            return [read(part) for _, part in pairs], list(nbpar.shard(range(n), **options))
        """
    )
    for n, options in itertools.product((1, 7), ({}, {"even": True}, {"shuffle": True, "seed": 3})):
        reply = nb.run(f"found = nbpar.spawn(lambda rank: cut(rank, {n}, {options}))")
        assert reply.stderr == ""
        for parts, expected in nb.eval("found"):
            assert parts == [expected] * len(parts)
    differing = "%%nbpar\nnbpar.shard(make(np.roll(np.arange(7), rank))[0]);"
    assert "shuffle=True" in nb.run(differing).stderr


@marks.needs("datasets")
@marks.pandas
@pytest.mark.full
def test_a_streamed_datasets_shard_is_a_streamed_dataset(nb):
    nb.run(
        """
        import datasets
        def cut(files, **options):
            stream = datasets.Dataset.from_dict({"a": range(11)}).to_iterable_dataset(files)
            part = nbpar.shard(stream, **options)
            assert type(part) is type(stream) and part.features == stream.features
            return [row["a"] for row in part]
        """
    )
    for files, shuffle in itertools.product((1, 3, 4), (False, True)):
        first, second = nb.eval(f"nbpar.spawn(lambda _: cut({files}, shuffle={shuffle}))")
        assert sorted(first + second) == list(range(11))
        assert (first != sorted(first)) == shuffle
        first, second = nb.eval(
            f"nbpar.spawn(lambda _: cut({files}, shuffle={shuffle}, even=True))"
        )
        assert (len(first), len(second), len({*first, *second})) == (5, 5, 10)
