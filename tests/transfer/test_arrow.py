"""These tests check that pyarrow's, pandas' and polars' Arrow data arrives unchanged, in one copy."""

import pytest
from support import marks, meters

pytestmark = [pytest.mark.once, marks.needs("pyarrow")]


def polars(test):
    return pytest.mark.libraries(marks.needs("polars")(test))


METERS = f"""{meters.SOURCE}
import gc, sys, numpy as np, pyarrow as pa
def in_segments(columns):
    "Return the share of the columns' bytes that lie in nbpar's shared memory."
    lines = [line.split()[0] for line in open("/proc/self/maps") if "memfd:nbpar" in line]
    spans = [[int(end, 16) for end in line.split("-")] for line in lines]
    buffers = [b for column in columns for chunk in column.chunks for b in chunk.buffers() if b]
    inside = [b for b in buffers if any(low <= b.address < high for low, high in spans)]
    return sum(b.size for b in inside) / sum(b.size for b in buffers)
def segments():
    return {{s.st_ino: s.st_size for s in segment_descriptors() if s.st_ino not in earlier}}
sys.last_value = sys.last_traceback = sys.last_exc = None
gc.collect()
earlier = {{s.st_ino for s in segment_descriptors()}}
"""
# This gives the bytes of a value's payload, wherever in it they are.
SENT = """
import io
from nbpar.transfer.packing import payload_of
from nbpar.transfer.pickler import Pickler
def sent(value):
    (pickler := Pickler(io.BytesIO())).dump(value)
    return payload_of(pickler, None, "it")[0].nbytes
"""
TABLE = """
import numpy as np, pyarrow as pa
n = 60_000
ints, offsets, nulls = pa.array(np.arange(n)), np.arange(n + 1, dtype="i4"), pa.array(np.arange(n) % 5 == 0)
text = pa.array([f"a rather long string {i}" if i % 7 else None for i in range(n)])
views = text.cast(pa.string_view())
table = pa.table(
    {
        "int": ints, "bool": nulls, "text": text, "views": views,
        "short": ints.cast("string").cast(pa.string_view()),
        "codes": pa.array(np.arange(n) % 9).dictionary_encode(),
        "list": pa.ListArray.from_arrays(offsets, views, mask=nulls),
        "map": pa.MapArray.from_arrays(offsets, ints, text),
        "struct": pa.StructArray.from_arrays([ints, views], ["a", "b"], mask=nulls),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((n, 2, 2))),
    },
    metadata={"made": "here"},
)
"""
FRAME = """
import numpy as np, polars as pl
i = pl.int_range(60_000)
text, digit = pl.when(i % 7 > 0).then(pl.format("a rather long string {}", i)), pl.when(i % 3 > 0).then((i % 10).cast(pl.String))
df = pl.select(
    int=i, text=text, short=digit, list=text.str.split(" "), struct=pl.struct(a=i, b=text), array=pl.concat_arr(text, text),
    category=digit.cast(pl.Categorical), narrow=digit.cast(pl.Categorical(pl.Categories("digits", "", pl.UInt8))),
    enum=digit.cast(pl.Enum(list("9876543210"))), time=i.cast(pl.Datetime("ns", "Europe/Paris")), money=i.cast(pl.Decimal(20, 2)),
).sort("int", descending=True)
def same(a, b): return a.schema == b.schema and a.equals(b)
"""


@pytest.mark.cluster_sample
def test_tables_and_their_slices_arrive_unchanged_and_a_slice_travels_alone(nb):
    nb.run(TABLE + SENT)
    nb.run(
        """
        parts = [table.slice(30_003, 100), table.to_batches()[0].slice(77, 100), table["list"][5:90], views[9:9], views[-50:]]
        parts.append(pa.concat_tables([table.slice(5, 40), table.slice(0, 0), table.slice(50_000, 40)]))
        for value, back in zip([table, *parts], nbpar.map(lambda x: x, [table, *parts]), strict=True):
            back.validate(full=True)
            assert type(back) is type(value) and back.equals(value)
        assert nbpar.spawn(lambda _: table.schema.equals(parts[0].schema, check_metadata=True)) == [True] * 2
        """
    )
    assert max(nb.eval("list(map(sent, parts))")) < 40_000
    assert nb.eval("sent(table)") > 5_000_000


@marks.linux
@pytest.mark.local("It reads the segments of this machine.")
@pytest.mark.full
def test_a_table_of_small_chunks_is_held_once_for_all_calls(nb):
    nb.run(METERS)
    nb.run(
        """
        values = np.arange(1_000_000)
        table = pa.table({"a": pa.chunked_array([values[i : i + 50_000].copy() for i in range(0, 950_000, 50_000)] + [values[-50_000:]])})
        def read(t): return in_segments(t.columns), t["a"][-1].as_py()
        with nbpar.Executor(2) as executor:
            found = [executor.submit(read, table).result()]
            first = segments()
            found += [call.result() for call in [executor.submit(read, table) for _ in range(5)]]
        found += nbpar.spawn(lambda _: read(table))
        """
    )
    assert set(nb.eval("found")) == {(1, 999_999)}
    assert 8_000_000 <= sum(nb.eval("first").values()) < 8_100_000
    assert nb.eval("segments().items() >= first.items()")
    assert nb.eval("values[-1] = 5\nnbpar.spawn(lambda _: read(table))") == [(1, 5)] * 2
    assert nb.eval("del table\nsum(segments().values())") < 100_000


def test_a_buffer_at_a_freed_address_is_not_taken_for_the_old_one(nb):
    nb.run(
        """
        import numpy as np, pyarrow as pa
        def total(column): return int(column.to_numpy().sum())
        found = [nbpar.map(total, [pa.array(np.full(200_000, i))])[0] for i in range(4)]
        whole = pa.array(np.repeat(np.arange(8), 200_000))
        found += nbpar.map(total, [whole[i * 200_000 :][:200_000] for i in range(4, 8)])
        """
    )
    assert nb.eval("found") == [i * 200_000 for i in range(8)]


@marks.pandas
@marks.linux
@pytest.mark.full
@pytest.mark.local("It reads the segments of this machine.")
def test_pandas_arrow_columns_are_held_once(nb):
    nb.run(METERS + SENT)
    nb.run(
        """
        import pandas as pd
        half = pd.DataFrame({"s": pd.array([f"row number {i}" for i in range(60_000)], "string[pyarrow]")})
        half["l"] = pd.array([[i] for i in range(60_000)], pd.ArrowDtype(pa.list_(pa.int64())))
        df = pd.concat([half, half], ignore_index=True)
        def read(frame):
            columns = [frame[name].array.__arrow_array__() for name in frame]
            return in_segments(columns), columns[0].num_chunks, frame.s.iloc[7]
        with nbpar.Executor(2) as executor:
            found = [executor.submit(read, df).result()]
            first = segments()
            found += [call.result() for call in [executor.submit(read, df.copy(deep=False)) for _ in range(4)]]
            assert segments() == first
        pd.testing.assert_frame_equal(nbpar.map(lambda x: x, [df.iloc[5:99]])[0], df.iloc[5:99])
        """
    )
    assert set(nb.eval("found")) == {(1, 1, "row number 7")}
    assert nb.eval("sent(half.iloc[500:600])") < 10_000
    assert nb.eval("df.loc[7, 's'] = 'new'\nnbpar.spawn(lambda _: read(df))") == [(1, 1, "new")] * 2


@marks.linux
@pytest.mark.local("It reads the segments of this machine.")
def test_a_shared_table_and_its_slices_cost_nothing_to_send(nb):
    nb.run(METERS + TABLE + SENT + "shared = nbpar.share(table)")
    assert nb.eval("shared.equals(table, check_metadata=True), in_segments(shared.columns)") == (
        True,
        1,
    )
    assert max(nb.eval("sent(shared), sent(shared.slice(7, 20_000))")) < 10_000
    assert nb.eval("nbpar.spawn(lambda _: shared.equals(table))") == [True] * 2


@marks.needs("datasets")
@marks.pandas
@marks.linux
@pytest.mark.full
@pytest.mark.local("It reads the segments of this machine.")
def test_a_dataset_in_memory_is_held_once(nb):
    nb.run(METERS + SENT)
    nb.run(
        """
        import datasets
        ds = datasets.Dataset.from_dict({"text": [f"a rather long string {i}" for i in range(50_000)]})
        shared, part = nbpar.share(ds), ds.select(range(700, 720))
        assert type(shared) is type(ds) and shared.features == ds.features
        assert sent(shared) < 10_000 and sent(part) < 10_000
        found = nbpar.spawn(lambda _: [(in_segments(d.data.columns), d[705]) for d in (ds, shared)] + [(1, part[5])], workers=1)
        """
    )
    assert nb.eval("found") == [[(1, {"text": "a rather long string 705"})] * 3]


@polars
@pytest.mark.cluster_sample
def test_polars_frames_arrive_unchanged(nb):
    nb.run(FRAME + SENT)
    nb.run(
        """
        odd = df.with_columns(
            pl.col("int").alias(""), wide=pl.col("int").cast(pl.Int128), none=None,
            inner=pl.struct("enum", "narrow"), many=pl.col("text").cast(pl.Categorical("many")),
        )
        frames = [df, odd, pl.concat([df, df], rechunk=False), odd[30_001:30_101], odd[7:15_000], odd.clear()]
        for frame, back in zip(frames, nbpar.map(lambda x: x, frames), strict=True):
            assert same(frame, back) and frame["int"].flags == back["int"].flags
        [series] = nbpar.spawn(lambda _: df["text"], workers=1)
        assert series.equals(df["text"], check_names=True, check_dtypes=True)
        lazy = df.lazy().filter(pl.col("int") < 5)
        assert same(nbpar.spawn(lambda _: lazy.collect())[0], df.tail(5))
        objects = pl.DataFrame({"o": pl.Series([{1}, None], dtype=pl.Object), "a": [1, 2]})
        [back] = nbpar.map(lambda x: x, [objects])
        assert back.schema == objects.schema and back.rows() == objects.rows()
        """
    )
    assert nb.eval("sent(odd[30_001:30_101])") < 60_000


@polars
def test_categories_keep_their_values_in_a_worker_that_knows_others(nb):
    nb.run(FRAME)
    nb.run(
        """
        def meet(_):
            sys.kept_for_test = pl.Series(["x", "7", "y"]).cast(pl.Categorical("late"))
        late = df["short"].cast(pl.Categorical("late")).to_frame().hstack(df.select("text"))
        with nbpar.Executor(1) as executor:
            executor.submit(meet, 0).result()
            values, back = executor.submit(lambda f: (f["short"].to_list(), f), late).result()
        """
    )
    assert nb.eval("values == df['short'].to_list() and same(back, late)")


@polars
@marks.linux
@pytest.mark.local("It reads the segments of this machine.")
@pytest.mark.parametrize("send", ["", "df = nbpar.share(df)"])
def test_polars_columns_are_read_in_place_and_sent_once(new_kernel, send):
    nb = new_kernel()
    nb.run(METERS + FRAME + send)
    nb.run(
        "def shares(_): return {c.name: in_segments([pa.chunked_array(c.to_physical())]) for c in df.drop('money')}"
    )
    shares, first = nb.eval("nbpar.spawn(shares, workers=1)[0], segments()")
    assert {name for name, share in shares.items() if share < 0.95} == set()
    assert nb.eval("nbpar.spawn(shares, workers=1)[0], segments()") == (shares, first)
    assert nb.eval("'pandas' in sys.modules") is False


@polars
def test_changes_to_a_polars_frame_between_calls_are_seen(nb):
    nb.run(
        """
        import numpy as np, polars as pl
        values = np.zeros(200_000)
        df = pl.DataFrame({"a": np.arange(200_000) * 2, "b": pl.Series(values)})
        read = lambda _: (df.shape, df.row(0), df.row(-1))
        """
    )
    changes = "0", "values[0] = 3", "df[0, 'a'] = 1", "df[0, 'a'] = 2", "df.extend(df.head(2))"
    for change in (*changes, "df.drop_in_place('a')"):
        nb.run(f"{change};")
        assert nb.eval("nbpar.spawn(read)") == [nb.eval("read(0)")] * 2


@polars
@pytest.mark.parametrize("rows", [50, 60_000])
def test_only_a_write_to_a_polars_frame_is_a_lost_write(nb, rows):
    nb.run(
        f"{FRAME}df = pl.concat([df[:{rows}]] * 2, rechunk=False).select('int', 'text', 'category')"
    )
    reads = (
        "df.group_by('category').len(), df.to_arrow(), df.write_parquet(__import__('io').BytesIO())"
    )
    assert nb.run(f"nbpar.spawn(lambda _: len(({reads})))").stderr == ""
    for write in ("df[3, 'int'] = -1", "df.extend(df.head(1))", "df.columns = ['a', 'b', 'c']"):
        assert "copies of `df`" in nb.run(f"def f(_): {write}\nnbpar.spawn(f)").stderr


@polars
def test_a_loop_reads_a_polars_frame_in_the_workers(nb):
    nb.run(FRAME)
    cell = "%%nbpar --loop\nfor k in range(4):\n  time.sleep(0.01)\n  pids.append((os.getpid(), df['int'][k]))"
    nb.run("pids = []")
    nb.run(cell)
    assert nb.eval(
        "[(pid != os.getpid(), v) for pid, v in pids] == [(True, v) for v in df['int'][:4]]"
    )


@polars
def test_an_object_that_holds_slices_comes_back_as_itself(nb):
    nb.run(FRAME + TABLE)
    nb.run(
        """
        class Holder: pass
        holder = Holder()
        holder.data = df[7:20_000], table.select(["int", "text"]).slice(7, 100)
        def change(h):
            h.data[0][0, "int"] = -1
            return h
        """
    )
    assert nb.eval("[nbpar.map(f, [holder])[0] is holder for f in (lambda h: h, change)]") == [
        True,
        False,
    ]


@polars
@pytest.mark.local("It hides a package from this machine's workers.")
def test_polars_works_without_pyarrow(new_kernel, tmp_path):
    (tmp_path / "pyarrow.py").write_text("raise ImportError")  # The workers find this one.
    nb = new_kernel()
    nb.run("import sys; sys.modules['pyarrow'] = None" + FRAME)
    nb.run("assert same(nbpar.map(lambda x: x, [df], workers=1)[0], df)")
    assert "pip install pyarrow" in nb.run("assert same(nbpar.share(df), df)").stderr


@polars
def test_sharing_names_what_polars_keeps_private(nb):
    nb.run(FRAME)
    assert nb.run("shared = nbpar.share(df)").stderr == ""
    assert nb.eval("shared[0, 'int'] = -1\nsame(shared[1:], df[1:])")
    wide = "nbpar.share(df.with_columns(wide=pl.col('int').cast(pl.Int128)));"
    assert "'wide' (Int128)" in nb.run(wide).stderr
    assert ".collect()" in nb.fail("nbpar.share(df.lazy())", "TypeError").message


@pytest.mark.libraries
@marks.needs("xarray")
@marks.pandas
@pytest.mark.local("Writes cannot go through to another machine.")
def test_xarray_objects_are_shared(nb):
    nb.run(SENT)
    nb.run(
        """
        import numpy as np, xarray as xr
        data = xr.Dataset({"a": (("t", "x"), np.zeros((2000, 100)), {"unit": "m"})}, {"t": np.arange(2000) * 2})
        shared, single = nbpar.share(data), nbpar.share(data.a)
        assert shared.identical(data) and single.identical(data.a) and sent(shared) < 5000
        assert nbpar.map(lambda x: x, [data])[0].identical(data)
        def write(rank): shared.a.loc[2 * rank] = rank + 1
        """
    )
    assert nb.run("nbpar.spawn(write)").stderr == ""
    assert nb.eval("shared.a[:3, 0].values.tolist(), float(data.a.sum())") == ([1, 2, 0], 0)
    nb.run("data.to_netcdf('data.nc', engine='scipy')")
    nb.run("with xr.open_dataset('data.nc') as lazy: shared = nbpar.share(lazy)")
    assert nb.run("nbpar.spawn(write)").stderr == ""
    assert nb.eval("shared.a[:3, 0].values.tolist()") == [1, 2, 0]
