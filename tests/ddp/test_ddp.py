"""These tests train with DistributedDataParallel and CUDA, as tutorials write it."""

import pytest
from support import first_cells, marks

pytestmark = marks.torch


@pytest.fixture
def nb(nb):
    nb.run(first_cells.TORCH)
    return nb


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=[pytest.mark.once, pytest.mark.full])])
def test_ddp_ends_with_the_weights_of_one_process(nb, ranks):
    nb.run(
        f"%%nbpar -n {ranks} --ddp --out trained@0\ntrained = DDP(model); train(trained, nbpar.shard)"
    )
    assert nb.eval("type(trained) is Net, gap(trained, model) > 0.01") == (True, True)
    assert nb.eval("train(model, torch.clone); gap(trained, model)") < 1e-6


@pytest.mark.once
@pytest.mark.full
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
@pytest.mark.once
@pytest.mark.full
def test_two_notebooks_at_a_time_listen_on_loopback_only(nb, new_kernel, tmp_path):
    other = new_kernel()
    cell = """
        %%nbpar -n 2 --ddp
        import os, psutil, time, torch.distributed as dist
        open(f"at{os.getpid()}", "w").close()
        while sum(name.startswith("at") for name in os.listdir()) < 4: time.sleep(0.01)
        dist.barrier()
        sorted({c.laddr.ip for c in psutil.net_connections() if c.pid == os.getpid() and c.status == "LISTEN"})
        """
    nb.start(cell)
    assert other.eval(cell) == nb.listen().result == [["127.0.0.1"]] * 2


@pytest.mark.once
@pytest.mark.parametrize("ranks", [2, marks.full(4)])
@pytest.mark.full
def test_ranks_with_loader_workers_read_every_sample_once(nb, ranks):
    cell = f"""
        %%nbpar -n {ranks} --ddp
        part = nbpar.shard(TensorDataset(torch.arange(103)), shuffle=True, epoch=3)
        [i for (batch,) in DataLoader(part, batch_size=4, num_workers=2) for i in batch.tolist()]
        """
    read = [i for part in nb.eval(cell) for i in part]
    assert sorted(read) == list(range(103)) != read


@pytest.mark.once
def test_a_kept_model_trains_on_in_the_next_cell(nb):
    first = "%%nbpar --ddp --keep net\nnet = DDP(model); train(net, nbpar.shard)"
    for _ in range(2):
        nb.run(first)
    nb.run("%%nbpar --out net@0\nassert isinstance(net.module, Net); train(net, nbpar.shard)")
    assert nb.eval(
        "train(model, torch.clone); train(model, torch.clone); type(net) is Net, gap(net, model) < 1e-6"
    ) == (True, True)
    assert nb.eval("%%nbpar\ntype(net).__name__") == ["DistributedDataParallel"] * 2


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
