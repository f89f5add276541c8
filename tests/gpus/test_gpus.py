"""These tests run on a stand-in for a GPU, and again on a real one where there is one."""

import pytest
from support import marks
from support.gpu_kernels import gpu_kernel, needs_cuda
from support.kernel import wait_until

from nbpar.runtime.gpus.spreading import shifted

pytestmark = marks.torch
on_stand_in = pytest.mark.parametrize("nb", ["stand-in"], indirect=True, scope="module")


@pytest.fixture(scope="module", params=["stand-in", pytest.param("cuda", marks=needs_cuda)])
def nb(request, tmp_path_factory):
    yield from gpu_kernel(tmp_path_factory.mktemp("gpus"), real=request.param == "cuda")


def test_views_arrive_as_views_of_one_copy(nb):
    nb.run(
        """
        whole = torch.zeros(20, 25_000, device=GPU)
        rows, halves = list(whole), whole.view(torch.float16)[3, 1::2]
        def write(_):
            whole[3] = 2
            storages = {t.untyped_storage().data_ptr() for t in (whole, halves, *rows)}
            return rows[3].sum().item(), halves[0].item(), len(storages), rows[3].device.type == GPU
        """
    )
    assert nb.eval("nbpar.spawn(write, workers=1)") == [(50_000, 2, 1, True)]


def test_only_what_is_in_view_is_sent(nb):
    nb.run(
        """
        from nbpar.runtime.common.segments import SEGMENT_CACHE
        from nbpar.transfer.sender import Sender
        whole = torch.zeros(20, 25_000, device=GPU)
        def megabytes(value):
            payload = Sender({}, SEGMENT_CACHE).pack(value, "it")
            return round(payload.nbytes / 1e6, 1), sum(payload.gpu_bytes.values()) / 1e6
        """
    )
    found = nb.eval("[megabytes(v) for v in (list(whole), [whole, whole.T], [whole[1], whole[7]])]")
    assert found == [(2, 2), (2, 2), (0.2, 0.2)]


def test_every_layout_survives_both_trips(nb):
    nb.run(
        """
        x = torch.randn(300, 200, device=GPU)
        z = torch.randn(3000, dtype=torch.complex64, device=GPU)
        values = [x, x.T, x[:, 7], x[5:9, ::3], x[3, 4], x[:0], x[2].expand(3, -1), x > 0,
                  x.bfloat16()[100, 1:], z.conj(), z.conj().imag, x.view(torch.uint8)[9, 3:]]
        def same(a, b): return (a.device, a.dtype, a.tolist()) == (b.device, b.dtype, b.tolist())
        alone = nbpar.map(lambda t: t, iter(values))
        [together] = nbpar.spawn(lambda _: values, workers=1)
        """
    )
    assert nb.eval("list(map(same, values * 2, alone + together))") == [True] * 24


def test_a_model_keeps_its_tied_weights_and_gradients(nb):
    nb.run(
        """
        model = nn.Sequential(nn.Embedding(900, 4), nn.Linear(4, 900)).to(GPU)
        model[1].weight = model[0].weight
        model(torch.tensor([1], device=GPU)).sum().backward()
        def look(_):
            return model[0].weight is model[1].weight, model[1].bias.grad.sum().item()
        """
    )
    reply = nb.run("nbpar.map(look, range(2))")
    assert (reply.result, reply.stderr) == ([(True, 900)] * 2, "")


def test_a_write_to_a_copy_is_reported_and_a_read_is_not(nb):
    nb.run("big = torch.zeros(20 << 20, device=GPU)")
    assert nb.run("nbpar.map(lambda i: big[-1].item(), range(2))").stderr == ""
    warning = nb.run("nbpar.map(lambda i: big.data[-1].add_(1).item(), range(2))").stderr
    assert "changed their copies of `big`" in warning
    assert "even after share_memory()" in warning
    nb.run("del big")


def test_a_process_is_told_that_its_writes_stay_with_it(nb):
    nb.run(
        """
        model = nn.Linear(4, 1).to(GPU).share_memory()
        def write(given): given.weight.data[0, 0] = 7
        process = nbpar.get_context().Process(target=write, args=[model])
        """
    )
    warning = nb.run("process.start(); process.join()").stderr
    assert "changed its copy of `model`" in warning
    assert "even after share_memory()" in warning


def test_a_loop_reads_gpu_data_and_returns_it(nb):
    nb.run("net, X = nn.Linear(8, 1).to(GPU).eval(), torch.randn(256, 8, device=GPU)")
    reply = nb.run(
        """
        %%nbpar --loop
        found, pids = [], set()
        for batch in X.split(32):
            with torch.no_grad():
                found.append(net(batch))
            pids.add(os.getpid())
        """
    )
    check = "torch.allclose(torch.cat(found), net(X), atol=1e-5), os.getpid() in pids"
    assert nb.eval(check) == (True, False), reply.stderr


def test_share_says_why_it_leaves_gpu_tensors(nb):
    reply = nb.run("kept = nn.Linear(4, 1).to(GPU); nbpar.share(kept);")
    assert "The GPU tensors in `kept` were not shared" in reply.stderr


@pytest.mark.parametrize("retries", [0, marks.full(1)])
def test_a_failed_context_costs_only_its_own_item(nb, retries):
    nb.run(
        f"""
        items = [9 if i in (2, 150) else i % 3 for i in range(200)]
        found = nbpar.map(read, items, workers=1, errors="collect", retries={retries})
        """
    )
    failed = "{i: 'CUDA error' in str(r) for i, r in enumerate(found) if r != 1}"
    assert nb.eval(failed) == {2: True, 150: True}


@pytest.mark.parametrize(
    "code",
    [
        "nbpar.map(read, [9], workers=1)",
        marks.full("nbpar.spawn(lambda _: read(9), workers=1)"),
    ],
)
def test_a_failed_context_does_not_reach_the_next_run(nb, code):
    assert "CUDA error" in nb.attempt(code).message
    assert nb.eval("nbpar.map(read, [0, 1, 2, 0])") == [1] * 4


def test_an_executor_replaces_a_failed_context(nb):
    nb.run(
        """
        with nbpar.Executor(1) as executor:
            calls = [executor.submit(read, i) for i in (0, 9, 1)]
        """
    )
    assert nb.eval("[call.exception() is None for call in calls]") == [True, False, True]


@on_stand_in
def test_an_ordinary_error_keeps_the_worker(nb):
    nb.run(
        """
        def divide(i): return read(0) / i and os.getpid()
        first, error, last = nbpar.map(divide, [1, 0, 1], workers=1, errors="collect")
        """
    )
    assert nb.eval("first == last, type(error).__name__") == (True, "ZeroDivisionError")


def test_memory_shows_while_it_is_held_and_goes_back_with_the_run(nb):
    nb.run(
        """
        def hold(_):
            cycle = [allocate(64 << 20)]
            cycle.append(cycle)
            while not os.path.exists("release"):
                time.sleep(0.01)
        executor = nbpar.Executor(1)
        call = executor.submit(hold, 0)
        """
    )
    wait_until(lambda: nb.eval("gpu_memory()") >= 64 << 20)
    nb.run("open('release', 'w').close(); executor.shutdown(); call.result()")
    assert nb.eval("gpu_memory()") < 64 << 20


@pytest.mark.full
def test_a_waiting_executor_gives_memory_back(nb):
    nb.run(
        """
        def churn():
            allocate(64 << 20)
            while not os.path.exists("stop"):
                time.sleep(0.01)
        executor = nbpar.Executor(1)
        call = executor.submit(churn)
        """
    )
    wait_until(lambda: nb.eval("gpu_memory()") >= 64 << 20)
    nb.run("open('stop', 'w').close(); call.result()")
    wait_until(lambda: nb.eval("gpu_memory()") < 64 << 20)
    nb.run("executor.shutdown()")


@on_stand_in
def test_the_number_of_workers_follows_the_gpu_data(nb):
    nb.run(
        """
        from nbpar.runtime.gpus.worker_count import most_workers
        from nbpar.transfer.payload import Payload
        def counts(*sent):
            payloads = [Payload(b"", gpu_bytes=sizes) for sizes in sent]
            return [most_workers(payloads, are_ranks=ranks) for ranks in (False, True)]
        small, large = {"cuda:0": 1 << 20}, {"cuda:0": 2 << 30}
        one = counts({}), counts(small), counts(large), counts(large, large), counts({"mps:0": 1})
        gpu_stand_in.install(3)
        three = counts(small), counts(large, large)
        gpu_stand_in.install(1)
        """
    )
    assert nb.eval("one") == ([None, None], [2, 1], [2, 1], [1, 1], [2, 1])
    assert nb.eval("three") == ([6, 3], [3, 3])


@on_stand_in
def test_gpu_items_go_to_few_workers_unless_the_number_is_given(nb):
    nb.run(
        """
        from unittest import mock
        nbpar.spawn(lambda _: None, workers=4)  # Warm workers are all ready at about one time.
        def pid(_): return time.sleep(0.02) or os.getpid()
        def used(**options):
            nbpar.configure(workers=None)
            try:
                with mock.patch("nbpar.system.granted_cpus", lambda: 4):
                    return len(set(nbpar.map(pid, [torch.ones(1)] * 16, **options)))
            finally:
                nbpar.configure(workers=2)
        """
    )
    wait_until(lambda: nb.eval("used(workers=4)") > 2)
    assert nb.eval("used()") <= 2


@on_stand_in
@pytest.mark.full
def test_a_gpu_variable_goes_to_few_workers_and_to_one_rank_for_each_gpu(nb):
    nb.run(
        """
        from unittest import mock
        weights = torch.ones(3)
        nbpar.configure(workers=None)
        try:
            with mock.patch("nbpar.system.granted_cpus", lambda: 4):
                pids = nbpar.map(lambda _: (weights.sum(), os.getpid())[1], range(16))
                ranks = nbpar.spawn(lambda rank: (rank, int(weights.sum())))
        finally:
            nbpar.configure(workers=2)
        """
    )
    assert nb.eval("len(set(pids)) <= 2, ranks") == (True, [(0, 3)])


@on_stand_in
@pytest.mark.full
def test_a_map_spreads_over_the_gpus_and_other_runs_keep_their_order(nb):
    nb.run(
        """
        use_gpus(3)
        def card(i, names):
            open(f"{names}{i}", "w").close()
            while not all(os.path.exists(f"{names}{other}") for other in range(3)):
                time.sleep(0.01)
            return gpu_stand_in.current_card()
        def mapped(names): return sorted(nbpar.map(lambda i: card(i, names), range(3), workers=3))
        """
    )
    try:
        assert nb.eval("mapped('a')") == ["4", "5", "6"]
        assert nb.eval("nbpar.spawn(lambda rank: card(rank, 'b'), workers=3)") == ["4"] * 3
        assert nb.eval("mapped('c')") == ["4", "5", "6"]
        nb.run("with nbpar.Executor(3) as e: found = list(e.map(card, range(3), 'ddd'))")
        assert nb.eval("found") == ["4"] * 3
        # Workers that have not started CUDA stay warm.
        pids = "sorted(nbpar.spawn(lambda _: os.getpid()))"
        assert nb.eval(pids) == nb.eval(pids)
    finally:
        nb.run("use_gpus(1)")


@pytest.mark.parametrize(
    ("visible", "count", "shift", "wanted"),
    [
        (None, 3, 1, "1,2,0"),
        (None, 2, 5, "1,0"),
        ("3, 1", 2, 1, "1,3"),
        ("GPU-a,GPU-b", 2, 2, "GPU-a,GPU-b"),
        ("0,1,-1,2", 2, 1, "1,0"),
    ],
)
def test_the_order_holds_the_same_gpus(visible, count, shift, wanted):
    assert shifted(visible, count, shift) == wanted
