"""These tests check that a notebook which seeds its own generators gets numbers that repeat."""

import pytest
from support import marks

NOTICE = "not the plain cell's"
IMPORTS = "import random, numpy as np\n"
#: Each is a statement that seeds a generator, and an expression that draws from it.
GENERATORS = [
    ("random.seed(0)", "random.random()"),
    ("np.random.seed(0)", "np.random.normal()"),
    ("rng = np.random.default_rng(0)", "rng.random()"),
    pytest.param(
        "import torch; torch.manual_seed(0)", "torch.rand(1)", marks=[marks.torch, pytest.mark.full]
    ),
    marks.full("random.seed('text'); random.randbytes(10**6)", "random.gauss(0, 1)"),
    marks.full("rng = np.random.RandomState(0)", "rng.normal()"),
    marks.full("rng = random.Random(0)", "rng.random()"),
    marks.full("rngs = [np.random.default_rng(n) for n in range(40)]", "rngs[39].random()"),
    pytest.param(
        "import pandas as pd; np.random.seed(0)",
        "pd.Series(range(10**5)).sample(9).mean()",
        marks=[marks.pandas, pytest.mark.full],
    ),
]
#: Each is a cell that calls `f` twelve times in {} workers.
FORMS = [
    "list(nbpar.imap(f, range(12), workers={}))",
    "%%nbpar --loop -n {}\n[f(i) for i in range(12)]",
    "with nbpar.Executor({}) as ex: out = list(ex.map(f, range(12)))\nout",
    marks.full("with nbpar.get_context().Pool({}) as p: out = p.map(f, range(12), 1)\nout"),
    pytest.param(
        "import joblib\nwith joblib.parallel_config('nbpar'):\n"
        "    out = list(joblib.Parallel({} + 1, return_as='generator')(map(joblib.delayed(f), range(12))))\nout",
        marks=[marks.needs("joblib"), pytest.mark.full],
    ),
]


def check_repeats(nb, seed, cell):
    """Check that the cell repeats after the seed with any number of workers, and else differs."""
    runs = []
    for workers in (1, 2):
        nb.run(seed + ";")
        runs.append(nb.eval(cell.format(workers)) + nb.eval(cell.format(workers)))
    assert runs[0] == runs[1]
    assert len(set(runs[0])) == len(runs[0])


@pytest.mark.parametrize(("seed", "draw"), GENERATORS)
def test_a_map_repeats(nb, seed, draw):
    nb.run(f"{IMPORTS}f = lambda _: float({draw})")
    check_repeats(nb, seed, "nbpar.map(f, range(12), workers={})")


@pytest.mark.once
@pytest.mark.parametrize("cell", FORMS)
def test_every_entry_point_repeats(nb, cell):
    nb.run(f"{IMPORTS}f = lambda _: np.random.rand()")
    check_repeats(nb, "np.random.seed(0)", cell)


@pytest.mark.once
def test_each_rank_has_a_stream_that_repeats(nb):
    nb.run(f"{IMPORTS}np.random.seed(0)")
    first, second = (nb.eval("%%nbpar\nnp.random.rand()") for _ in range(2))
    assert len({*first, *second}) == 4
    nb.run("np.random.seed(0)")
    assert nb.eval("%%nbpar -n 3\nnp.random.rand()")[:2] == first


@pytest.mark.full
@pytest.mark.once
def test_a_restart_repeats_a_seed_from_before_the_extension_and_says_so_once(new_kernel):
    runs = []
    for workers in (1, 2):
        nb = new_kernel(load=False)
        nb.run(
            f"{IMPORTS}from random import seed\nseed(0); np.random.seed(0); random.randbytes(9999);"
        )
        nb.run("%load_ext nbpar\nimport nbpar\nf = lambda _: (random.random(), np.random.rand())")
        call = f"nbpar.map(f, range(6), workers={workers}, quiet={{}})"
        replies = [nb.run(call.format(quiet)) for quiet in (True, False, False)]
        assert [reply.stderr.count(NOTICE) for reply in replies] == [0, 1, 0]
        runs.append([reply.result for reply in replies] + [nb.eval("f(0)")])
    assert runs[0] == runs[1]


@pytest.mark.once
@pytest.mark.full
def test_nothing_is_said_unless_the_workers_drew_on_the_notebooks_seed(new_kernel):
    nb = new_kernel()
    nb.run(f"{IMPORTS}random.random(); f = lambda _: (random.random(), np.random.rand())")
    assert nb.run("nbpar.map(f, range(6), workers=2, seed=1)").stderr == ""
    nb.run("nbpar.map(f, range(6), workers=0, seed=1)")
    replies = [nb.run("nbpar.map(f, range(6), workers=2)") for _ in range(2)]
    assert [reply.stderr for reply in replies] == ["", ""]
    assert len({*replies[0].result, *replies[1].result}) == 12

    nb.run("random.seed(0); np.random.seed(0); rng = np.random.default_rng(0)")
    assert nb.run("nbpar.map(lambda _: bool(rng), range(6), workers=2)").stderr == ""
    after = nb.eval("f(0), rng.random()")
    assert after == nb.eval(
        "random.seed(0); np.random.seed(0); f(0), np.random.default_rng(0).random()"
    )

    nb.run("def own(i): random.seed(i); np.random.seed(i); return f(i)")
    reply = nb.run("nbpar.map(own, range(6), workers=2) == [own(i) for i in range(6)]")
    assert (reply.result, reply.stderr) == (True, "")


@pytest.mark.once
@pytest.mark.parametrize(("taken", "advances"), [(3, False), (4, True)])
def test_only_the_items_that_were_read_advance_the_generator(nb, tmp_path, taken, advances):
    nb.run(
        f"""
        import random
        def f(i):
            while i == 0 and not os.path.exists("4"): time.sleep(0.01)
            open(str(i), "w").close()
            return i >= 3 and random.random()
        random.seed(0); before = random.getstate()
        results = nbpar.imap(f, range(99))
        for _ in range({taken}): next(results)
        """
    )
    assert nb.eval("random.getstate() != before") == advances
    assert nb.eval("before = random.getstate(); results.close(); random.getstate() == before")


@pytest.mark.once
def test_draws_after_a_failed_item_do_not_advance_the_generator(nb):
    nb.run(
        """
        import random
        def f(i):
            while i == 0 and not os.path.exists("2"): time.sleep(0.01)
            open(str(i), "w").close()
            return random.random() / i if i else 1 / 0
        random.seed(0)
        """
    )
    nb.fail("nbpar.map(f, range(9))", "ZeroDivisionError")
    assert nb.eval("random.random() == random.Random(0).random()")


@pytest.mark.once
def test_runs_that_overlap_draw_different_numbers(nb):
    nb.run(f"{IMPORTS}random.seed(0); f = lambda i: i and random.random()")
    pairs = nb.eval("list(zip(nbpar.imap(f, range(5)), nbpar.imap(f, range(5)), strict=True))")
    assert len({number for pair in pairs[1:] for number in pair}) == 8
    nb.run(
        "with nbpar.Executor(1) as a, nbpar.Executor(1) as b: x, y = a.submit(f, 1), b.submit(f, 1)"
    )
    assert nb.eval("x.result() != y.result()")


@pytest.mark.once
def test_a_retry_draws_new_numbers_that_repeat(nb):
    nb.run(f"{IMPORTS}def f(_):\n    x = random.random()\n    assert x < 0.5\n    return x")
    check_repeats(nb, "random.seed(0)", "nbpar.map(f, range(12), retries=40, workers={})")


@pytest.mark.local
def test_a_first_draw_after_many_quick_items_is_reported(nb):
    # The last chunks are so short that their items may not count as quick. Neither may any
    # item in a worker that has yet to import numpy.random, so `module` brings that at the start.
    nb.run(f"{IMPORTS}nbpar.shutdown(); np.random.seed(0); module = np.random")
    nb.run("f = lambda i: i == 500_000 and module.rand()")
    assert "`np.random` may not repeat" in nb.run("nbpar.map(f, range(10**6));").stderr


@pytest.mark.once
def test_a_seeded_notebook_keeps_its_threads_and_its_explicit_seeds(nb):
    nb.run(f"{IMPORTS}f = lambda _: (np.random.rand(), os.environ['OMP_NUM_THREADS'])")
    cell = "nbpar.map(f, [0], workers=1)[0][1], nbpar.map(f, range(4), seed=1)"
    assert nb.eval(f"np.random.seed(0); {cell}") == nb.eval(f"np.random.seed(1); {cell}")
    assert nb.eval(cell)[0] == nb.eval(f"np.random.mtrand._rand.__init__(); {cell}")[0]


@pytest.mark.once
def test_an_input_that_draws_gets_the_numbers_of_serial_code(nb):
    nb.run("import random; f = lambda x: (x, random.random())")
    cell = "random.seed(0); list(nbpar.imap(f, (random.random() for _ in range(40)), workers={}))"
    pairs = nb.eval(cell.format(1))
    assert nb.eval(cell.format(2)) == pairs
    assert [x for x, _ in pairs] == nb.eval("random.seed(0); [random.random() for _ in range(40)]")


@pytest.mark.once
def test_a_loop_may_draw_in_the_workers_and_in_the_notebook(nb):
    nb.run(f"{IMPORTS}f = lambda: np.random.rand()")
    cell = """
        %%nbpar --loop -n {}
        out = [0.0]
        for i in range(6):
            x = f()
            out += [x, np.random.normal(out[-1])]
        out[1:]
        """
    check_repeats(nb, "np.random.seed(0)", cell)


@pytest.mark.full
@pytest.mark.once
def test_a_run_inside_an_item_follows_only_the_notebooks_seed(nb):
    nb.run(f"{IMPORTS}f = lambda _: np.random.rand()")
    nb.run("def outer(_): return nbpar.map(f, [0], workers=1)[0], f(0)")
    check_repeats(nb, "np.random.seed(0)", "nbpar.map(outer, range(2), workers={})")
    for workers in (0, 1):
        after = nb.eval(f"nbpar.map(outer, [0], workers={workers}, seed=1)[0][1]")
        assert [after] == nb.eval("nbpar.map(f, [0], seed=1)")
