"""These tests use `nbpar.share` on arrays, tensors, modules, frames and objects that hold them."""

import pytest
from support import marks, meters
from support.kernel import wait_until

pytestmark = pytest.mark.local("Shared memory belongs to one machine.")


#: This cell measures the bytes and the descriptors that the kernel's shared segments take.
METERS = f"""{meters.SOURCE}
import gc, numpy as np
def held():
    return sum({{s.st_ino: s.st_blocks * 512 for s in segment_descriptors()}}.values()) >> 20
def fds(_=None):
    return len(segment_descriptors(named="memfd"))
"""


@pytest.mark.parametrize("size", [4, 1 << 18])
def test_writes_to_an_array_are_seen_by_all_and_earn_no_warning(nb, size):
    nb.run(f"import numpy as np\nout = nbpar.share(np.zeros({size}))\ntail = out[2:]")
    mapped = nb.run("def fill(i): out[i] = i + 1\nnbpar.map(fill, range(2));")
    ranked = nb.run("%%nbpar\ntail[rank] = out[rank] * 10")
    assert nb.eval("out[:4].tolist()") == [1, 2, 10, 20]
    assert mapped.stderr == ranked.stderr == ""


@pytest.mark.once
def test_arrays_keep_their_values_layout_and_flags(nb):
    nb.run(
        """
        import numpy as np
        base = np.arange(60_000.0).reshape(200, 300)
        frozen = np.arange(5)
        frozen.flags.writeable = False
        arrays = [
            base, base.T, base[::-2, 5:], base[:, 7], np.array(3), np.zeros((0, 2)), frozen,
            np.array(["a", "bc"]), np.arange(3).astype("M8[D]"), np.arange(4, dtype=">i2"),
            np.ones(3, [("a", "u1"), ("b", "f8", 2)]), np.ma.masked_less(np.arange(4), 2),
        ]
        shared = [nbpar.share(a) for a in arrays]
        def describe(a): return str(a.tolist()), str(a.dtype), a.flags.writeable, type(a).__name__
        """
    )
    assert nb.eval("nbpar.map(describe, shared) == [describe(a) for a in arrays]")
    assert nb.eval("shared[1].flags.f_contiguous and nbpar.share(shared[0]) is shared[0]")


@pytest.mark.once
def test_shared_arrays_come_back_from_workers_attached(nb):
    nb.run(
        """
        import numpy as np
        ours = nbpar.share(np.zeros(4))
        back, made = nbpar.map(lambda i: (ours[1:], nbpar.share(np.zeros(1 << 17))), [0])[0]
        nbpar.shutdown()
        back[0] = 5
        nbpar.map(lambda i: made.__setitem__(i, 7), [3]);
        """
    )
    assert nb.eval("ours.tolist(), made[:4].tolist()") == ([0, 5, 0, 0], [0, 0, 0, 7])


@pytest.mark.once
def test_a_workers_own_workers_see_the_same_memory(nb):
    nb.run(
        """
        import numpy as np
        out, rows = nbpar.share(np.zeros(2)), nbpar.share([{"n": 3}, {"n": 4}])
        def inner(i): out[i] = rows[i]["n"]
        nbpar.map(lambda _: nbpar.map(inner, range(2), workers=1), [0]);
        """
    )
    assert nb.eval("out.tolist()") == [3, 4]


@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_descriptors_do_not_grow_with_the_arrays_and_nothing_is_copied_again(nb):
    nb.run(METERS)
    count = """
        arrays = [nbpar.share(np.ones(80_000 if i % 20 == 0 else 10)) for i in range({})]
        made = nbpar.map(lambda i: nbpar.share(np.ones(10)), range(len(arrays)), workers=1)
        before = held()
        seen = nbpar.spawn(lambda rank: (fds(), held(), len(arrays)), workers=1)[0]
        gc.collect()
        fds(), seen[0], seen[1] - before
        """
    few, many = nb.eval(count.format(5)), nb.eval(count.format(2000))
    # What earlier tests left in this kernel may cost one more segment, but not hundreds.
    assert many[0] - few[0] <= 1
    assert many[1] == few[1]
    assert min(many[:2]) > 0
    assert many[2] <= 1


@marks.linux
def test_memory_is_freed_with_the_last_reference(nb):
    nb.run(f"{METERS}\nnbpar.shutdown()\ngc.collect()\nbefore = held()")
    nb.run(
        """
        arrays = [nbpar.share(np.ones(1 << 20)) for _ in range(6)]
        class Cycle:
            data = arrays
        nbpar.spawn(lambda rank: len(Cycle.data))
        part = arrays[0][:3]
        """
    )
    assert nb.eval("held() - before") in (48, 49)
    nb.run("del arrays[:4]")
    wait_until(lambda: nb.eval("held() - before") in (24, 25))  # The workers collect the cycle.
    assert nb.eval("arrays.clear()\nheld() - before, part.tolist()")[1] == [1, 1, 1]
    nb.run("del part")
    wait_until(lambda: nb.eval("held() - before") <= 1)


@marks.linux
@pytest.mark.once
def test_memory_that_a_forked_child_uses_lasts_until_the_child_is_killed(nb):
    nb.run(
        METERS
        + """
import multiprocessing, warnings
warnings.filterwarnings("ignore", ".*fork")
gc.collect()
data = nbpar.share(np.ones(4 << 20))
ours, theirs = multiprocessing.Pipe()
def serve():
    while theirs.recv():
        theirs.send(float(data.sum()))
child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
child.start()
full = held()
del data
"""
    )
    assert nb.eval("ours.send(1)\nours.recv(), full - held()") == (4 << 20, 0)
    nb.run("child.kill()\nchild.join()")
    wait_until(lambda: nb.eval("full - held()") >= 31)


@marks.posix
@pytest.mark.once
@pytest.mark.full
def test_where_parts_cannot_be_freed_descriptors_still_level_off(script):
    done = script(
        """
        import nbpar, numpy as np, psutil, threading
        from nbpar.system import file_ranges
        file_ranges.can_free = lambda: False  # macOS and Windows cannot.
        before = psutil.Process().num_fds()
        arrays = [nbpar.share(np.zeros(600_000 if i < 40 else 10)) for i in range(500)]
        grown = psutil.Process().num_fds() - before
        nbpar.map(lambda i: arrays[i].fill(i), range(500), workers=1)
        print(grown <= 27, [a[-1] for a in arrays] == list(range(500)))
        nbpar.shutdown()
        del arrays
        # These threads have a file open while they take their last look at the processes.
        [t.join() for t in threading.enumerate() if t.name in ("nbpar-monitor", "nbpar-watchdog")]
        print(psutil.Process().num_fds() - before <= 1)
        """
    )
    assert done.stdout.split() == ["True"] * 3, done.stderr


@marks.torch
@pytest.mark.once
def test_a_module_is_shared_in_place_and_trains_in_the_workers(nb):
    reply = nb.run(
        """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Linear(2, 2))
        model[2].weight = weight = model[0].weight
        before = weight.detach().clone()
        assert nbpar.share(model) is model and model[0].weight is model[2].weight is weight
        def step(_):
            model(torch.randn(4, 2)).sum().backward()
            with torch.no_grad():
                model[2].weight += 1
        nbpar.map(step, [0])
        torch.equal(weight, before + 1), weight.requires_grad, int(model[1].num_batches_tracked)
        """
    )
    assert (reply.result, reply.stderr) == ((True, True, 1), "")


@marks.torch
@pytest.mark.once
def test_a_tensor_stays_attached_after_share_memory_and_a_queue(nb):
    nb.run(
        """
        import torch
        t = nbpar.share(torch.zeros(6, dtype=torch.bfloat16).reshape(2, 3))
        def write(i):
            t.share_memory_()[0, i] = 1
        t.share_memory_()
        queue = torch.multiprocessing.get_context("spawn").SimpleQueue()
        queue.put(t[1])
        queue.get()[2] = 2
        nbpar.map(write, range(2));
        """
    )
    assert nb.eval("t.tolist(), t.is_shared()") == ([[1, 1, 0], [0, 0, 2]], True)


@marks.torch
@marks.linux
@pytest.mark.once
def test_a_dataset_is_shared_in_place_and_works_in_a_stock_dataloader(nb):
    nb.run(
        """
        import numpy as np, threading, torch, warnings
        warnings.filterwarnings("ignore", ".*fork")
        class Images(torch.utils.data.Dataset):
            def __init__(self):
                self.pixels = torch.arange(4000.0).reshape(1000, 4)
                self.pair = (self.pixels.numpy()[:, 0], {"seen": np.zeros(1000)})
                self.rows = self.alias = [{"label": i % 3} for i in range(1000)]
                self.classes, self.lock = ["a", "b", "c"], threading.Lock()
            def __len__(self): return 1000
            def __getitem__(self, i):
                self.pair[1]["seen"][i] += 1
                return self.pixels[i], self.rows[i]["label"]
        images = Images()
        subset = torch.utils.data.Subset(images, range(6))
        assert nbpar.share(subset) is subset
        images.pair[0][5] = -1
        def epoch(size):
            loader = torch.utils.data.DataLoader(subset, size, num_workers=2, multiprocessing_context="fork")
            return list(loader)
        """
    )
    assert nb.eval("[y.tolist() for _, y in epoch(3)]") == [[0, 1, 2]] * 2
    assert nb.eval("rows = epoch(None)\nrows[0][0][1] = 9\nrows[5][0].tolist()") == [-1, 21, 22, 23]
    assert nb.eval("images.pair[1]['seen'][:7].tolist(), images.pixels[0, 1].item()") == (
        [2] * 6 + [0],
        9,
    )
    assert nb.eval("images.rows is images.alias, type(images.classes) is list") == (True, True)
    nb.fail("images.rows.append(1)", "TypeError")


@pytest.mark.once
def test_slots_frozen_dataclasses_and_named_tuples(nb):
    nb.run(
        """
        import collections, dataclasses, numpy as np
        @dataclasses.dataclass(frozen=True, slots=True)
        class Frozen:
            data: object
        Pair = collections.namedtuple("Pair", "left right")
        pair = nbpar.share(Pair(Frozen(np.zeros(1)), np.zeros(1)))
        nbpar.map(lambda _: (pair.left.data.fill(1), pair.right.fill(2)), [0]);
        """
    )
    assert nb.eval("pair.left.data.tolist(), pair.right.tolist()") == ([1], [2])


@marks.pandas
@marks.needs("pyarrow")
@pytest.mark.once
def test_a_frame_with_strings_is_sent_without_a_copy(nb):
    reply = nb.run(
        """
        import numpy as np, pandas as pd
        from nbpar.transfer.sender import Sender
        from nbpar.transfer.memory.segment_cache import SegmentCache
        n = 50_000
        words = [f"word {i}" for i in range(n)]
        original = pd.DataFrame({
            "x": np.arange(n) / 2, "text": words, "old": pd.Series(words, dtype=object),
            "kind": pd.Categorical(np.arange(n) % 3), "some": pd.array([1, None] * (n // 2)),
            "when": pd.date_range("2020", periods=n, freq="s", tz="UTC"),
        }).set_index(pd.Index(words, dtype=object))
        frame = nbpar.share(original)
        expected = original.astype({c: frame[c].dtype for c in ("old", "text")}).set_axis(frame.index)
        def check(_):
            return frame.loc["word 7", "old"], frame
        word, back = nbpar.map(check, [0])[0]
        pd.testing.assert_frame_equal(back, expected)
        word, original["old"].dtype == object, Sender({}, SegmentCache()).pack(back.iloc[5:], "").nbytes < 8000
        """
    )
    assert (reply.result, reply.stderr) == (("word 7", True, True), "")
    written = nb.run("def edit(_): frame.loc['word 0', 'text'] = 'new'\nnbpar.map(edit, [0]);")
    assert "changed their copies of `frame`" in written.stderr
    mixed = nb.run("nbpar.share(pd.DataFrame({'boxes': [[1], [2, 3]]})).boxes.tolist()")
    assert mixed.result == [[1], [2, 3]]
    assert "column 'boxes' are not shared" in mixed.stderr


@pytest.mark.once
def test_what_cannot_be_shared_is_refused_and_left_as_it_was(nb):
    nb.run(
        """
        import numpy as np, threading
        class Holder: pass
        holder = Holder()
        holder.array, holder.rows = (array := np.ones(3)), [1] * 1000 + [threading.Lock()]
        things = np.array([{}])
        """
    )
    message = nb.fail("nbpar.share(holder)", "TransferError").message
    assert "`holder.rows[1000]` cannot be shared" in message
    assert "_thread.lock" in message
    assert nb.eval("holder.array is array and type(holder.rows) is list")
    assert "`things` cannot be shared" in nb.fail("nbpar.share(things)", "TransferError").message
    assert "dict.fromkeys" in nb.fail("nbpar.share({1})", "TypeError").message
    assert "Nothing in `Holder` was shared" in nb.run("nbpar.share(Holder());").stderr
