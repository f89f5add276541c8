"""These tests check that arrays, tensors and frames arrive with the right values, in one copy."""

import pytest
from support import marks, meters

SEGMENTS = f"""{meters.SOURCE}
import gc, numpy as np
def segments(pid="self"):
    return {{s.st_ino: s.st_size for s in segment_descriptors(pid) if s.st_ino not in earlier}}
def mappings(pid="self"):
    return [line.split() for line in open(f"/proc/{{pid}}/maps") if "memfd:nbpar" in line]
def mapped(pid="self"):
    spans = [words[0].split("-") for words in mappings(pid) if int(words[4]) not in earlier]
    return sum(int(b, 16) - int(a, 16) for a, b in spans) >> 20
sys.last_value = sys.last_traceback = sys.last_exc = None
gc.collect()
# Other tests left these in this kernel. One is the last large pickle that went to a cluster.
earlier = {{s.st_ino for s in segment_descriptors()}} | {{int(words[4]) for words in mappings()}}
"""


@pytest.mark.cluster_sample
@marks.torch
@pytest.mark.once
def test_changes_between_cells_are_seen(nb):
    nb.run(
        "import torch\nt = torch.zeros(10_000_000); a = torch.zeros(100_000).numpy()\nread = lambda _: (t[-1].item(), float(a[7]))"
    )
    assert nb.eval("nbpar.spawn(read)") == [(0, 0)] * 2
    assert nb.eval("t.numpy()[-1] = 1; a[7] = 2\nnbpar.spawn(read)") == [(1, 2)] * 2


@pytest.mark.local("It looks at the kernel's own segments.")
@marks.linux
def test_segments_are_reused_replaced_and_freed(nb):
    nb.run(SEGMENTS)
    nb.run(
        "a, b = np.ones(4 << 20), np.ones(8 << 20)\nuse = lambda _: (float(a[0] + b[0]), os.getpid())"
    )
    pids = [pid for _, pid in nb.eval("nbpar.spawn(use)")]
    first = nb.eval("segments()")
    assert sorted(size >> 20 for size in first.values()) == [32, 64]
    assert nb.eval("nbpar.spawn(use); segments()") == first
    second = nb.eval("a[0] = 5; nbpar.spawn(use); segments()")
    assert len(second) == 2
    assert [first[inode] >> 20 for inode in first.keys() & second.keys()] == [64]
    assert [size >> 20 for size in nb.eval("del b; segments()").values()] == [32]
    assert nb.eval("del a; segments()") == {}
    assert nb.eval(f"[(mapped(pid), segments(pid)) for pid in {pids}]") == [(0, {})] * 2


@marks.linux
def test_a_result_is_mapped_writable_and_freed(nb):
    nb.run(SEGMENTS)
    nb.run("a, b = nbpar.spawn(lambda r: np.full(4 << 20, r))\na += 7")
    assert nb.eval("int(a[0]), int(b[0]), mapped(), segments()") == (7, 1, 64, {})
    assert nb.eval("del a; mapped()") == 32


@marks.linux
@pytest.mark.once
def test_an_array_in_every_item_is_stored_once(nb):
    nb.run(SEGMENTS)
    nb.run(
        "big = np.ones(2 << 20)\ninode = lambda item: [l.split()[4] for l in open('/proc/self/maps') if 'memfd:nbpar' in l and 'rw-p' in l]"
    )
    assert (
        nb.eval(
            "len({i for found in nbpar.map(inode, [(big, i) for i in range(12)]) for i in found})"
        )
        == 1
    )


@marks.linux
@pytest.mark.once
def test_small_slices_do_not_bring_their_storage(nb):
    nb.run(SEGMENTS)
    nb.run(
        "X = np.arange(8_000_000.).reshape(8000, 1000)\nrows, column, second = X[10:12, 5:], X[:, 3], X[:, 4]"
    )
    assert nb.eval(
        "%%nbpar -n 1\nrows.sum().item(), column[-1].item(), second[0].item(), mapped()"
    ) == [(21893980.0, 7999003.0, 4.0, 0)]
    assert nb.eval(
        "columns = nbpar.map(lambda j: X[:, j], range(4))\nall((c == X[:, j]).all() for j, c in enumerate(columns)), mapped()"
    ) == (True, 0)


@marks.torch
@pytest.mark.once
def test_aliasing_layout_and_flags(nb):
    nb.run(
        """
        import numpy as np, torch
        base = torch.arange(40_000.).reshape(200, 200)
        flipped, corner, array = base.T, base[1:, 1::2], base.numpy()[::-1]
        parts = torch.split(torch.arange(133), 16)
        model = torch.nn.Sequential(torch.nn.Linear(40, 40), torch.nn.Linear(40, 40))
        model[1].weight = model[0].weight
        model[1].bias.requires_grad_(False)
        model(torch.ones(40)).sum().backward()
        model[0].bias.note = "kept"
        frozen = np.arange(5); frozen.flags.writeable = False
        def facts():
            base[1, 1] = -1
            w = model[0].weight
            return (
                flipped.stride(), flipped[1, 1].item(), corner.storage_offset(), corner[0, 0].item(),
                array.strides, float(array[-2, 1]), frozen.flags.writeable,
                len({p.untyped_storage().data_ptr() for p in parts}), parts[-1].tolist(),
                w is model[1].weight, type(w).__name__, w.is_leaf, w.grad.sum().item(),
                [p.requires_grad for p in model.parameters()], model[0].bias.note,
            )
        """
    )
    assert nb.eval("%%nbpar -n 1\nfacts()") == [nb.eval("facts()")]


@marks.torch
@pytest.mark.parametrize(
    "make",
    [
        "torch.eye(3).to_sparse()",
        "torch.empty(0, 3)",
        "torch.tensor(3.5)",
        "torch.ones(3, dtype=torch.cfloat).mul(1j).conj()",
        "torch.ones(3, dtype=torch.cfloat).mul(1j).conj().imag",
        "torch.arange(3.).expand(2000, 3)",
        "torch.rand(2, 3, 40, 40).to(memory_format=torch.channels_last)",
        "torch.rand(5).as_subclass(type('Mine', (torch.Tensor,), {'__module__': '__main__'}))",
    ],
)
@pytest.mark.once
def test_unusual_tensors_make_the_round_trip(nb, make):
    nb.run(f"import torch\nt = {make}\n[u] = nbpar.spawn(lambda _: t, workers=1)")
    assert (
        nb.eval("type(u) is type(t), u.layout == t.layout, torch.equal(u.to_dense(), t.to_dense())")
        == (True,) * 3
    )


@pytest.mark.parametrize(
    "make",
    [
        "np.array([{'a': 1}, None])",
        "np.ma.masked_greater(np.arange(5000), 2)",
        "np.rec.fromarrays([np.arange(3), np.ones(3)], names='a,b')",
        "np.broadcast_to(np.arange(3), (5000, 3))",
        "np.lib.stride_tricks.sliding_window_view(np.arange(5000), 3)",
        "np.frombuffer(b'abcd' * 900, 'u1')",
        "np.zeros((0, 3))",
        "np.array(3.5)",
    ],
)
@pytest.mark.once
def test_unusual_arrays_make_the_round_trip(nb, make):
    nb.run(f"import numpy as np\na = {make}\n[b] = nbpar.spawn(lambda _: a, workers=1)")
    nb.run("facts = lambda x: (type(x), x.dtype, x.shape, x.tolist(), x.flags.writeable)")
    assert nb.eval("facts(a) == facts(b)")


@marks.torch
@pytest.mark.once
def test_autograd_history_is_dropped_with_a_warning(nb):
    nb.run("import torch\nw = torch.ones(2, requires_grad=True); loss = w.sum()")
    reply = nb.run("%%nbpar -n 1\nloss.requires_grad")
    assert reply.result == [False]
    assert "`loss` has a grad_fn" in reply.stderr
    assert (
        nb.run("nbpar.map(lambda i: w * i, range(8))").stderr.count("a result has a grad_fn") == 1
    )
    assert "`w` has hooks" in nb.run("w.register_hook(print)\nnbpar.spawn(lambda _: len(w))").stderr


@marks.torch
@pytest.mark.once
def test_small_storages_can_grow(nb):
    nb.run("import torch\nsmall, empty = torch.ones(3), torch.empty(0)")
    assert nb.eval("%%nbpar -n 1\nlen(small.resize_(9000)), len(empty.resize_(5))") == [(9000, 5)]


@marks.torch
@marks.posix
@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
@pytest.mark.once
@pytest.mark.full
def test_only_what_torch_shared_writes_through(script, strategy):
    done = script(
        f"""
        import nbpar, torch, warnings
        warnings.simplefilter("ignore")
        torch.multiprocessing.set_sharing_strategy({strategy!r})
        open("f", "wb").write(bytes(40_000))
        shared, private = torch.zeros(10_000).share_memory_(), torch.from_file("f", size=10_000)
        def write(_):
            shared[1:][0] = private[0] = 1
            return shared
        [back] = nbpar.spawn(write, workers=1)
        back[2] = 2
        print(shared[:3].tolist(), private[0].item())
        """
    )
    assert done.stdout == "[0.0, 1.0, 2.0] 0.0\n", done.stderr


@pytest.mark.local("Writes cannot go through to another machine.")
def test_memory_mapped_files_travel_by_path(nb):
    nb.run(
        """
        import numpy as np
        np.save("f.npy", np.zeros((4, 5000)))
        column = np.load("f.npy", mmap_mode="r+")[:, 7]
        reader, scratch = np.asarray(np.load("f.npy", mmap_mode="r")), np.load("f.npy", mmap_mode="c")
        scratch[0, 0] = 9
        """
    )
    reply = nb.run(
        "%%nbpar\ncolumn[rank] = 1\ntype(column).__name__, float(reader[rank, 7]), reader.flags.writeable, float(scratch[0, 0])"
    )
    assert (reply.result, reply.stderr) == ([("memmap", 1, False, 9)] * 2, "")
    assert nb.eval("np.load('f.npy')[:, 7].tolist()") == [1, 1, 0, 0]


@marks.linux
@pytest.mark.once
def test_a_mapped_file_that_was_replaced_is_not_reopened(nb):
    nb.run(
        "import numpy as np\nnp.save('f.npy', np.ones(9)); old = np.load('f.npy', mmap_mode='r')"
    )
    nb.run("np.save('g.npy', np.zeros(9)); os.replace('g.npy', 'f.npy')")
    assert nb.eval("%%nbpar -n 1\nfloat(old.sum())") == [9]


@marks.pandas
@marks.linux
@pytest.mark.once
def test_frames_are_shared_and_reused(nb):
    nb.run(SEGMENTS)
    nb.run(
        """
        import pandas as pd
        n = 200_000
        df = pd.DataFrame({
            "x": np.arange(n) / 2, "s": pd.array([f"row {i}" for i in range(n)], "string[pyarrow]"), "i": pd.array(range(n), "Int64"),
            "c": pd.Categorical(["a", "b"] * (n // 2)), "t": pd.date_range("2020", periods=n, freq="s", tz="UTC"),
        })
        [back] = nbpar.spawn(lambda _: df, workers=1)
        pd.testing.assert_frame_equal(back, df)
        """
    )
    first = nb.eval("segments()")
    assert sum(first.values()) > 0.9 * nb.eval("int(df.memory_usage().sum())")
    assert (
        nb.eval("%%nbpar\nlen(nbpar.shard(df)), len(df.query('x < @n / 4'))")
        == [(100_000, 100_000)] * 2
    )
    assert nb.eval("segments()") == first


@marks.pandas
@pytest.mark.once
def test_frames_that_share_columns_stay_independent(nb):
    nb.run(
        """
        import pandas as pd
        df = pd.DataFrame({"a": range(5000), "b": 1.0})
        renamed, column, indexed = df.rename(columns=str.upper), df["a"], df.set_index("a")
        def edit():
            df.loc[0, "a"] = -1
            return [int(v) for v in (df.a[0], renamed.A[0], column[0], indexed.index[0])]
        """
    )
    assert nb.eval("%%nbpar -n 1\nedit()") == [nb.eval("edit()")]


@pytest.mark.once
@pytest.mark.full
def test_a_large_copied_variable_gets_a_hint(nb):
    nb.run(
        "rows = [{'id': i, 'name': str(i)} for i in range(500_000)]\ndef count(_): return len(rows)"
    )
    assert "`rows` is copied into every worker" in nb.run("nbpar.spawn(count)").stderr
    assert nb.run("nbpar.spawn(count, quiet=True)").stderr == ""


@pytest.mark.once
@pytest.mark.local("It is about the huge pages of a local segment.")
@pytest.mark.parametrize("send", ["", "data = nbpar.share(data)"])
def test_every_byte_of_a_large_unaligned_array_arrives(nb, send):
    nb.run(
        f"""
        import numpy as np, zlib
        data = np.frombuffer(np.random.default_rng(0).bytes((70 << 20) + 12345), np.uint8)[777:].copy()
        expected = zlib.crc32(data)
        {send}
        """
    )
    assert nb.eval("nbpar.map(lambda _: zlib.crc32(data), range(2)) == [expected] * 2")


@pytest.mark.once
@pytest.mark.local("Writes cannot go through to another machine.")
def test_a_view_of_a_multiprocessing_array_writes_through(nb):
    nb.run("import numpy as np\nview = np.frombuffer(nbpar.get_context().RawArray('d', 4))[1:]")
    reply = nb.run("%%nbpar\nview[rank] = 2")
    assert (nb.eval("view.tolist()"), reply.stderr) == ([2, 2, 0], "")
