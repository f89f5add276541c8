"""DataLoader, Hogwild, DDP and CUDA, as tutorials write them."""

import pytest
from support import marks, meters

pytestmark = marks.torch
once = pytest.mark.once

DEFINITIONS = """
    import gc, random, warnings, numpy as np, psutil, torch, torch.distributed as dist
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset, get_worker_info
    warnings.filterwarnings("ignore", "This DataLoader will create")
    ctx = nbpar.get_context()
    class Noisy(Dataset):
        def __init__(self): self.x = torch.arange(24 * 5000.).reshape(24, -1)
        def __len__(self): return len(self.x)
        def __getitem__(self, i): return self.x[i] + torch.rand(1), random.random() + np.random.rand(), get_worker_info().id
    class Stream(IterableDataset):
        def __iter__(self):
            info = get_worker_info()
            return (torch.ones(i) * info.dataset.scale for i in range(info.id, 9, info.num_workers))
    class Net(nn.Module):
        def __init__(self): super().__init__(); self.a, self.b = nn.Linear(4, 8), nn.Linear(8, 1)
        def forward(self, x): return self.b(torch.tanh(self.a(x)))
    def flat(tree):
        return [v for part in tree for v in flat(part)] if isinstance(tree, (list, tuple)) else [tree.tolist()]
    torch.manual_seed(0)
    model, X, y = Net(), torch.randn(64, 4), torch.randn(64, 1)
    def train(net, mine):
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        for batch in torch.arange(64).split(16):
            opt.zero_grad(); nn.functional.mse_loss(net(X[mine(batch)]), y[mine(batch)]).backward(); opt.step()
    def gap(a, b): return max((p - q).abs().max().item() for p, q in zip(a.parameters(), b.parameters()))
"""


@pytest.fixture
def nb(nb):
    nb.run(DEFINITIONS)
    yield nb
    if not nb.busy:
        nb.run("nbpar.uninstall()")


@marks.linux
@pytest.mark.parametrize(
    "arguments",
    [
        "Noisy(), batch_size=8, shuffle=True, persistent_workers=True",
        pytest.param("Noisy(), batch_size=5, shuffle=True", marks=once),
        pytest.param(
            "Stream(), batch_size=2, collate_fn=lambda b: b, worker_init_fn=lambda i: setattr(get_worker_info().dataset, 'scale', i + 2)",
            marks=once,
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


@once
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


@once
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


@once
def test_a_loaders_errors_and_crashes_surface(nb):
    nb.run(
        "load = lambda f: list(DataLoader(range(4), collate_fn=f, num_workers=1, multiprocessing_context=ctx))"
    )
    nb.fail("load(lambda b: 1 / 0)", "ZeroDivisionError")
    reply = nb.fail("load(lambda b: os.kill(os.getpid(), 9))", "RuntimeError")
    assert "loader 0 was killed by SIGKILL" in reply.stderr


@marks.linux
@once
@pytest.mark.alone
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
            # Not USS, which gains the libraries' pages whenever another test's process ends.
            own = psutil.Process().memory_info()
            return during, (own.rss - own.shared) >> 20, lasting_descriptors(), list(segments() - earlier)
        earlier = segments()  # what other tests left in this kernel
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
@once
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


@pytest.mark.parametrize(
    "cell",
    [
        "%%nbpar\ntrain(model, nbpar.shard)",
        pytest.param(
            "p = ctx.Process(target=train, args=(model, torch.clone)); p.start(); p.join()",
            marks=once,
        ),
        pytest.param(
            "nbpar.install()\ntorch.multiprocessing.spawn(lambda rank, m: train(m, torch.clone), (model,), nprocs=2)",
            marks=once,
        ),
    ],
)
def test_hogwild(nb, cell):
    nb.run("import copy\nbefore = copy.deepcopy(model); model.share_memory()")
    assert "changed their copies" not in nb.run(cell).stderr
    assert nb.eval("gap(before, model)") > 0.01


@once
def test_torch_spawn_raises_a_childs_error(nb):
    assert (
        "ZeroDivisionError"
        in nb.fail(
            "nbpar.install()\ntorch.multiprocessing.spawn(lambda r: 1 / r, nprocs=2)",
            "ProcessRaisedException",
        ).message
    )


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=once)])
def test_ddp_ends_with_the_weights_of_one_process(nb, ranks):
    nb.run(
        f"%%nbpar -n {ranks} --ddp --out trained@0\ntrained = DDP(model); train(trained, nbpar.shard)"
    )
    assert nb.eval("type(trained) is Net, gap(trained, model) > 0.01") == (True, True)
    assert nb.eval("train(model, torch.clone); gap(trained, model)") < 1e-6


@once
def test_pasted_set_up_is_harmless_and_the_cell_can_be_run_again(nb):
    pasted = """
        from torch.distributed import init_process_group
        def main(rank, size):
            os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = "localhost", "12355"
            for _ in range(2):
                init_process_group("gloo", rank=rank, world_size=size)
                dist.all_reduce(total := torch.ones(1)); dist.destroy_process_group()
            return total.item(), os.environ["LOCAL_RANK"]
        """
    nb.run(pasted)
    for _ in range(2):
        assert nb.eval("nbpar.spawn(main, (2,), ddp=True)") == [(2, "0"), (2, "1")]
    assert (
        "world_size=8, but here it is 2"
        in nb.fail("%%nbpar --ddp\nmain(rank, 8)", "NbparError").message
    )
    assert (
        "rank 1"
        in nb.fail("%%nbpar --ddp\nif rank: raise KeyError\ndist.barrier()", "KeyError").traceback
    )
    nb.start("%%nbpar --ddp\nprint('in')\ntime.sleep(60) if rank else dist.barrier()")
    nb.listen(lambda reply: reply.stdout.count("in") == 2)
    nb.manager.interrupt_kernel()
    assert nb.listen().error == "KeyboardInterrupt"
    assert nb.eval("%%nbpar --ddp\ndist.get_world_size()") == [2, 2]
    assert nb.eval("%%nbpar\ndist.is_initialized(), 'RANK' in os.environ") == [(False, False)] * 2
    assert nb.eval("%%nbpar --ddp -n 0\ndist.get_world_size()") == [1]
    assert nb.eval("dist.is_initialized(), 'RANK' in os.environ") == (False, False)


@marks.linux
@once
def test_two_notebooks_at_a_time_listen_on_loopback_only(nb, new_kernel, tmp_path):
    other = new_kernel()
    cell = """
        %%nbpar -n 2 --ddp
        import os, psutil, time, torch.distributed as dist
        open(f"at{os.getpid()}", "w").close()
        while sum(name.startswith("at") for name in os.listdir()) < 4: time.sleep(0.01)
        dist.barrier()
        sorted({c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"})
        """
    nb.start(cell)
    assert other.eval(cell) == nb.listen().result == [["127.0.0.1"]] * 2


@once
def test_ranks_with_loader_workers_read_every_sample_once(nb):
    cell = """
        %%nbpar -n 4 --ddp
        part = nbpar.shard(TensorDataset(torch.arange(103)), shuffle=True, epoch=3)
        [i for (batch,) in DataLoader(part, batch_size=4, num_workers=2) for i in batch.tolist()]
        """
    read = [i for part in nb.eval(cell) for i in part]
    assert sorted(read) == list(range(103)) != read


@once
def test_a_kept_model_trains_on_in_the_next_cell(nb):
    first = "%%nbpar --ddp --keep net\nnet = DDP(model); train(net, nbpar.shard)"
    for _ in range(2):
        nb.run(first)
    nb.run("%%nbpar --out net@0\nassert isinstance(net.module, Net); train(net, nbpar.shard)")
    assert nb.eval(
        "train(model, torch.clone); train(model, torch.clone); type(net) is Net, gap(net, model) < 1e-6"
    ) == (True, True)
    assert nb.eval("%%nbpar\ntype(net).__name__") == ["DistributedDataParallel"] * 2


@marks.needs("datasets")
@once
def test_hugging_face_datasets_map(nb):
    nb.run("os.environ['HF_HUB_OFFLINE'] = '1'\n%nbpar install\nimport datasets\nK = 3")
    nb.run(
        "def extend(row): return {'y': row['x'] * K, 'ours': 'nbpar.runtime.worker.main' in sys.modules}"
    )
    mapped = nb.eval(
        "datasets.Dataset.from_dict({'x': range(8)}).map(extend, num_proc=2).to_dict()"
    )
    assert (mapped["y"], set(mapped["ours"])) == ([3 * i for i in range(8)], {True})


def test_workers_use_cuda_after_the_kernel_has(nb):
    if not nb.eval("torch.cuda.is_available()"):
        pytest.skip("needs a GPU")
    nb.run("t = torch.arange(4., device='cuda'); model.cuda()")
    assert nb.eval(
        "[(r.device.type, r.tolist()) for r in nbpar.spawn(lambda rank: t * rank)][1]"
    ) == ("cuda", [0, 1, 2, 3])
    assert nb.eval(
        "%%nbpar -n 1 --ddp\ndist.all_reduce(t); 'nccl' in dist.get_backend(), model(t).is_cuda"
    ) == [(True, True)]
