"""Common slips that would otherwise be silently wrong, or hang."""

import pytest
from support import marks

pytestmark = pytest.mark.once


@pytest.mark.parametrize("items", ["np.random.permutation(64)", "random.sample(range(64), 64)"])
def test_ranks_that_shard_different_orders(nb, items):
    nb.run(f"import random, numpy as np\nsame = {items}")
    assert "shuffle=True" in nb.run(f"%%nbpar --seed 0\nlen(nbpar.shard({items}))").stderr
    assert nb.run("%%nbpar\nlen(nbpar.shard(same))").stderr == ""


@pytest.mark.parametrize(
    "call",
    [
        "nbpar.map(draw, [rng] * 4)",
        "nbpar.map(draw, (rng for _ in range(4)))",
        "with nbpar.Executor(2) as ex: list(ex.map(lambda _: draw(rng), range(4)))",
    ],
)
def test_one_generator_for_many_items(nb, call):
    nb.run("import numpy as np\nrng = np.random.default_rng(0); draw = lambda g: g.random()")
    assert nb.run(call).stderr.count("can draw the same numbers") == 1
    assert nb.run("nbpar.map(draw, rng.spawn(50));").stderr == ""


def test_a_function_that_only_changes_its_items(nb):
    assert "changed its items" in nb.run("nbpar.map(lambda row: row.update(y=1), [{}, {}])").stderr
    assert nb.run("nbpar.map(lambda row: row.update(y=1) or row, [{}, {}])").stderr == ""


def test_what_was_written_to_a_per_worker_file_is_there_after_the_run(nb):
    nb.run(
        "log = nbpar.per_worker(lambda: open(f'{os.getpid()}.txt', 'a'))\nnbpar.map(lambda i: log.write(i), 'abcdef')"
    )
    assert nb.eval("sorted(''.join(open(name).read() for name in os.listdir()))") == list("abcdef")


def test_a_view_of_a_multiprocessing_array_writes_through(nb):
    nb.run("import numpy as np\nview = np.frombuffer(nbpar.get_context().RawArray('d', 4))[1:]")
    reply = nb.run("%%nbpar\nview[rank] = 2")
    assert (nb.eval("view.tolist()"), reply.stderr) == ([2, 2, 0], "")


def test_results_asked_for_after_the_pool_has_ended(nb):
    nb.run("with nbpar.get_context().Pool(1) as pool: late = pool.map_async(time.sleep, [20] * 3)")
    nb.fail("late.get(10)", "NbparError")


def test_stored_results_are_not_restarted_from_themselves(nb):
    nb.run("stored = nbpar.map(abs, [-1, -2], to='r')")
    assert (
        "another folder"
        in nb.fail("nbpar.map(str, stored, to='r', if_changed='restart')", "NbparError").message
    )
    assert nb.eval("list(nbpar.load('r'))") == [1, 2]


@marks.torch
def test_torch_slips(nb):
    nb.run(
        "import torch\nfrom torch.utils.data import DataLoader\nnet = torch.nn.Linear(4, 1); opt = torch.optim.SGD(net.parameters(), 0.1)"
    )
    assert (
        "Shard the dataset"
        in nb.fail("%%nbpar\nnbpar.shard(DataLoader(range(9), shuffle=True))", "TypeError").message
    )
    cell = "p = nbpar.get_context().Process(target=torch.nn.init.ones_, args=(net.bias,)); p.start(); p.join()"
    assert "share_memory" in nb.run(cell).stderr
    uneven = """
        %%nbpar --ddp
        wrapped = torch.nn.parallel.DistributedDataParallel(net)
        for batch in DataLoader(nbpar.shard(torch.ones(17, 4)), batch_size=8): wrapped(batch).sum().backward()
        """
    assert "Rank 1 has finished, but rank 0 is waiting" in nb.fail(uneven, "NbparError").message
    stderr = nb.run("%%nbpar --keep net\nnet(torch.ones(4)).backward(); opt.step()").stderr
    assert "`opt` is not kept" in stderr
    assert "--out net" not in stderr


def test_a_stop_iteration_does_not_end_a_pools_imap_early(nb):
    nb.run("def first(n): return next(iter(range(n)))")
    cell = "with nbpar.get_context().Pool(1) as pool: list(pool.imap(first, [1, 0, 1]))"
    assert "raised StopIteration" in nb.fail(cell, "RuntimeError").message


@pytest.mark.parametrize(
    ("use", "remedy"), [("exit()", "in place of exit()"), ("log.write('a')", "a file of its own")]
)
def test_the_remedy_fits_what_could_not_be_sent(nb, use, remedy):
    cell = f"with open('log', 'w') as log: nbpar.map(lambda _: {use}, [1])"
    assert remedy in nb.fail(cell, "TransferError").message


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        ("nbpar.map(abs, [1], n_jobs=2)", "'n_jobs'. Use workers="),
        ("nbpar.spawn(abs, nprocs=2)", "'nprocs'. Use workers="),
        ("nbpar.imap(abs, [1], chunksize=2)", "'chunksize'. Leave it out"),
        ("nbpar.map(abs, [1], worker=2)", "Did you mean workers?"),
        ("nbpar.map(round, [1], ndigits=2)", "functools.partial(function, ndigits=...)"),
    ],
)
def test_a_keyword_that_is_not_an_option(nb, call, advice):
    assert advice in nb.fail(call, "TypeError").message
