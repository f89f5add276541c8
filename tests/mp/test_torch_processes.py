"""These tests run the processes that torch and its users start: DataLoader, Hogwild and others."""

import sys

import pytest
from support import first_cells, marks, meters

pytestmark = marks.torch


@pytest.fixture
def nb(nb):
    nb.run(first_cells.TORCH)
    return nb


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@marks.linux
@pytest.mark.parametrize(
    "arguments",
    [
        "Noisy(), batch_size=8, shuffle=True, persistent_workers=True",
        pytest.param("Noisy(), batch_size=5, shuffle=True", marks=pytest.mark.once),
        pytest.param(
            "Stream(), batch_size=2, collate_fn=lambda b: b, worker_init_fn=lambda i: setattr(get_worker_info().dataset, 'scale', i + 2)",
            marks=pytest.mark.once,
        ),
    ],
)
def test_the_same_batches_as_the_stock_loader(nb, arguments):
    reply = nb.run(
        f"""
        def epochs(context):
            torch.manual_seed(1)
            loader = DataLoader({arguments}, num_workers=2, multiprocessing_context=context)
            return [flat(list(loader)) for _ in range(2)]
        ours = epochs(ctx)
        ours == epochs("fork"), len(ours[0]) > 3
        """
    )
    assert (reply.result, reply.stderr) == ((True, True), "")


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@pytest.mark.once
def test_a_plain_loader_after_install_pickles_its_dataset_once(nb):
    nb.run(
        """
        pickled = []
        class Counted(Noisy):
            def __reduce__(self): pickled.append(1); return Noisy, ()
        nbpar.install()
        nbpar.configure(quiet=True)  # The widget pickles small variables again, for their size.
        """
    )
    assert nb.eval("len(list(DataLoader(Counted(), num_workers=4))), len(pickled)") == (24, 1)


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@pytest.mark.once
def test_shared_data_in_a_loaders_workers(nb):
    nb.run(
        """
        class Records(Dataset):
            def __init__(self): self.rows, self.reads = nbpar.share({"id": i} for i in range(2000)), nbpar.share(np.zeros(2000))
            def __len__(self): return len(self.rows)
            def __getitem__(self, i): self.reads[i] += 1; return self.rows[i]["id"]
        load = lambda data: torch.cat(list(DataLoader(data, 100, num_workers=2, multiprocessing_context=ctx))).tolist()
        records, stored = Records(), nbpar.map(abs, range(50), to="stored")
        """
    )
    assert nb.eval("load(records) == list(range(2000)), set(records.reads.tolist())") == (True, {1})
    assert nb.eval("load(stored)") == list(range(50))


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@pytest.mark.once
@pytest.mark.full
def test_a_loaders_errors_and_crashes_surface(nb):
    nb.run(
        "load = lambda f: list(DataLoader(range(4), collate_fn=f, num_workers=1, multiprocessing_context=ctx))"
    )
    nb.fail("load(lambda b: 1 / 0)", "ZeroDivisionError")
    crash, cause = "os.kill(os.getpid(), 9)", "SIGKILL"
    if sys.platform == "win32":  # There, a killed process looks like one that has exited.
        crash, cause = "ctypes.cast(8, ctypes.py_object).value", "an access violation"
    reply = nb.fail(f"import ctypes\nload(lambda b: {crash})", "RuntimeError")
    assert f"loader 0 was killed by {cause}" in reply.stderr


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@marks.linux
@pytest.mark.once
@pytest.mark.alone
@pytest.mark.full
def test_twenty_epochs_stay_flat(nb):
    nb.run(meters.SOURCE)
    nb.run(
        """
        loader = DataLoader(TensorDataset(torch.ones(64, 1 << 18)), 8, num_workers=2, multiprocessing_context=ctx)
        def segments():
            return {s.st_ino for s in segment_descriptors(named="") if s.st_size >= 64 << 20}
        def epoch():
            batches = iter(loader); next(batches)
            during = nbpar.stats().total_bytes >> 20
            for _ in batches: pass
            del batches; gc.collect()
            # USS would gain the libraries' pages whenever another test's process ends.
            own = psutil.Process().memory_info()
            return during, (own.rss - own.shared) >> 20, lasting_descriptors(), list(segments() - earlier)
        earlier = segments()  # Other tests left these in this kernel.
        nbpar.configure(quiet=True)
        """
    )
    during, after, fds, segments = zip(*nb.eval("[epoch() for _ in range(20)]"), strict=True)
    assert max(during[10:]) < max(during[:10]) + 40
    assert min(after[-3:]) < max(after[:3]) + 10
    assert min(fds[10:]) <= fds[1]
    assert len(segments[0]) == 1
    assert segments.count(segments[0]) == 20


@marks.linux
@pytest.mark.once
@pytest.mark.full
def test_kept_and_large_batches_need_no_descriptors_or_dev_shm(confined_script):
    done = confined_script(
        """
        import resource, torch, nbpar
        from torch.utils.data import DataLoader
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        nbpar.install()
        kept = list(DataLoader(torch.arange(5000.)[:, None].expand(5000, 40_000), num_workers=2))
        large = DataLoader(torch.ones(1).expand(400, 1 << 18), batch_size=50, num_workers=2)
        print([int(b[0, -1]) for b in kept] == list(range(5000)), [b.nbytes >> 20 for b in large])
        """
    )
    assert done.stdout == f"True {[50] * 8}\n", done.stderr


@pytest.mark.local("Writes cannot go through to another machine.")
@pytest.mark.parametrize(
    "cell",
    [
        "%%nbpar\ntrain(model, nbpar.shard)",
        pytest.param(
            "p = ctx.Process(target=train, args=(model, torch.clone)); p.start(); p.join()",
            marks=pytest.mark.once,
        ),
        pytest.param(
            "nbpar.install()\ntorch.multiprocessing.spawn(lambda rank, m: train(m, torch.clone), (model,), nprocs=2)",
            marks=pytest.mark.once,
        ),
    ],
)
def test_hogwild(nb, cell):
    nb.run("import copy\nbefore = copy.deepcopy(model); model.share_memory()")
    assert "changed their copies" not in nb.run(cell).stderr
    assert nb.eval("gap(before, model)") > 0.01


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@pytest.mark.once
def test_torch_spawn_raises_a_childs_error(nb):
    assert (
        "ZeroDivisionError"
        in nb.fail(
            "nbpar.install()\ntorch.multiprocessing.spawn(lambda r: 1 / r, nprocs=2)",
            "ProcessRaisedException",
        ).message
    )


@pytest.mark.local("Pools, processes and loaders stay on the kernel's machine.")
@marks.needs("datasets")
@pytest.mark.once
@pytest.mark.full
def test_hugging_face_datasets_map(nb):
    nb.run("os.environ['HF_HUB_OFFLINE'] = '1'\n%nbpar install\nimport datasets\nK = 3")
    nb.run(
        "def extend(row): return {'y': row['x'] * K, 'ours': 'nbpar.runtime.worker.main' in sys.modules}"
    )
    mapped = nb.eval(
        "datasets.Dataset.from_dict({'x': range(8)}).map(extend, num_proc=2).to_dict()"
    )
    assert (mapped["y"], set(mapped["ours"])) == ([3 * i for i in range(8)], {True})
