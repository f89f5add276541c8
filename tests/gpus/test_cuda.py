"""These tests need a real CUDA GPU. They cover what no stand-in can show."""

import pytest
from support import marks
from support.gpu_kernels import gpu_kernel, needs_cuda

pytestmark = [marks.torch, needs_cuda, pytest.mark.full]


@pytest.fixture(scope="module")
def nb(tmp_path_factory):
    yield from gpu_kernel(tmp_path_factory.mktemp("cuda"), real=True)


def test_a_run_does_not_start_cuda_in_the_kernel_or_in_a_worker(tmp_path):
    for kernel in gpu_kernel(tmp_path, real=True):
        started = "nbpar.map(lambda _: torch.cuda.is_initialized(), range(2))"
        assert kernel.eval(f"{started}, torch.cuda.is_initialized()") == ([False, False], False)


def test_the_driver_gets_back_what_a_run_used(nb):
    nb.run(
        """
        def free(): return torch.cuda.mem_get_info()[0]
        nbpar.spawn(lambda _: read(0))
        data = allocate(512 << 20)
        before = free()
        nbpar.map(lambda _: len(data) + len(allocate(512 << 20)), range(4))
        """
    )
    assert nb.eval("before - free()") < 256 << 20


def test_gpu_data_gets_few_workers_by_default(nb):
    nb.run("nbpar.configure(workers=None); ones = torch.ones(8, device=GPU)")
    try:
        gpus, pids = nb.eval("torch.cuda.device_count()"), "len(set(nbpar.map({}, {})))"
        assert nb.eval("len(nbpar.spawn(lambda _: len(ones)))") <= gpus
        assert nb.eval(pids.format("lambda _: len(ones) and os.getpid()", "range(99)")) <= 2 * gpus
        assert nb.eval(pids.format("lambda _: os.getpid()", "[ones] * 99")) <= 2 * gpus
    finally:
        nb.run("nbpar.configure(workers=2)")


def test_a_map_uses_several_gpus_with_no_mismatch(nb):
    if nb.eval("torch.cuda.device_count()") < 2:
        pytest.skip("needs two GPUs")
    nb.run(
        """
        ones = torch.ones(2, device="cuda")
        def add(i):
            open(f"started{i}", "w").close()
            while not os.path.exists(f"started{1 - i}"):
                time.sleep(0.01)
            total = ones + torch.ones(2).cuda() + torch.ones(2, device="cuda:0")
            return total, os.environ.get("CUDA_VISIBLE_DEVICES")
        totals, orders = zip(*nbpar.map(add, range(2)))
        """
    )
    assert nb.eval("(sum(totals) + ones).tolist(), len(set(orders))") == ([7, 7], 2)


def test_running_out_of_memory_is_an_ordinary_error(nb):
    nb.fail("nbpar.map(lambda _: len(allocate(1 << 42)), range(2))", "OutOfMemoryError")
    assert nb.eval("nbpar.map(read, range(2))") == [1, 1]


def test_a_seed_repeats_draws_on_the_gpu(nb):
    draw = "nbpar.map(lambda _: torch.rand(1, device=GPU).item(), range(6), seed=1, workers={})"
    assert len(set(drawn := nb.eval(draw.format(2)))) == 6
    assert nb.eval(draw.format(3)) == drawn


def test_ddp_trains_a_gpu_model(nb):
    nb.run("model = nn.Linear(4, 2).cuda(); before = model.weight.tolist()")
    nb.run(
        """
        %%nbpar -n 2 --ddp -o model@0
        wrapped = nn.parallel.DistributedDataParallel(model.cuda())
        wrapped(torch.ones(4, device="cuda") + rank).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        """
    )
    assert nb.eval("model.weight.is_cuda, model.weight.tolist() != before") == (True, True)


def test_a_loader_pins_its_batches(nb):
    nb.run(
        """
        from torch.utils.data import DataLoader, TensorDataset
        nbpar.install()
        loader = DataLoader(TensorDataset(torch.randn(64, 999)), 16, num_workers=2, pin_memory=True)
        pinned = [batch.is_pinned() for batch, in loader]
        nbpar.uninstall()
        """
    )
    assert nb.eval("pinned") == [True] * 4


def test_a_loop_trains_as_the_notebook_does(nb):
    nb.run(
        """
        X = torch.randn(256, 8, device=GPU)
        def fit(rate):
            torch.manual_seed(0)
            optimizer = torch.optim.SGD((net := nn.Linear(8, 1).cuda()).parameters(), rate)
            for _ in range(20):
                optimizer.zero_grad()
                (loss := net(X).square().mean()).backward()
                optimizer.step()
            return loss.item()
        """
    )
    nb.run("%%nbpar --loop\nlosses = []\nfor rate in (0.1, 0.01):\n    losses.append(fit(rate))")
    assert nb.eval("losses") == pytest.approx(nb.eval("[fit(0.1), fit(0.01)]"))


#: By the library that it needs, a cell that defines `compute`. It must give the same in a worker.
LIBRARIES = {
    "triton": """
        compiled = torch.compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh()).cuda())
        def compute(i): return compiled(torch.full([4], float(i), device=GPU)).sum().item()
        """,
    "cupy": """
        import cupy
        numbers = cupy.arange(10)
        def compute(i): return int(numbers.sum()) + i
        """,
    "jax": """
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        numbers, double = jax.numpy.arange(4.0), jax.jit(lambda x: 2 * x)
        def compute(i): return float(double(numbers + i).sum())
        """,
    "transformers": """
        import transformers
        bert = transformers.BertModel(transformers.BertConfig(num_hidden_layers=1)).eval().cuda()
        def compute(i): return bert(torch.full([1, 8], i, device=GPU)).pooler_output.sum().item()
        """,
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=marks.needs(n)) for n in LIBRARIES])
def test_a_library_computes_the_same_in_a_worker(nb, name):
    nb.run(LIBRARIES[name])
    wanted = nb.eval("[compute(0), compute(1)]")
    assert nb.eval("nbpar.map(compute, range(2))") == pytest.approx(wanted, rel=1e-4)


@marks.needs("accelerate")
def test_accelerate_finds_the_gpu_of_its_rank(nb):
    reply = nb.run(
        "%%nbpar -n 1 --ddp -o kind@0\nimport accelerate\nkind = accelerate.Accelerator().device.type"
    )
    assert nb.eval("kind") == "cuda", reply.stderr
