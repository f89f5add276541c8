"""These tests check that random numbers differ between workers, and repeat with a seed."""

import pytest
from support import marks

GLOBAL = [
    "random.random()",
    "np.random.rand()",
    "from_import()",
    pytest.param("__import__('torch').rand(1).item()", marks=marks.torch),
]

CAPTURED = [
    ("np.random.default_rng(0)", "rng.random()"),
    ("np.random.default_rng(0)", "rng.spawn(1)[0].random()"),
    ("np.random.RandomState(0)", "rng.rand()"),
    ("random.Random(0)", "rng.random()"),
    pytest.param(
        "__import__('torch').Generator()",
        "__import__('torch').rand(1, generator=rng).item()",
        marks=marks.torch,
    ),
]
IMPORTS = "import random, numpy as np\nfrom random import random as from_import\n"


@pytest.mark.parametrize("draw", GLOBAL)
def test_global_generators(nb, draw):
    nb.run(f"{IMPORTS}f = lambda _: float({draw})")
    assert len(set(nb.eval("nbpar.spawn(f) + nbpar.spawn(f)"))) == 4
    seeded = nb.eval("%%nbpar --seed 1\nf(rank)")
    assert len(set(seeded)) == 2
    assert nb.eval("%%nbpar --seed 1\nf(rank)") == seeded != nb.eval("%%nbpar --seed 2\nf(rank)")
    assert nb.eval("%%nbpar --seed 1 -n 0\nf(rank)") == seeded[:1]
    runs = nb.eval("[nbpar.map(f, range(30), workers=n, seed=1) for n in (0, 1, 2)]")
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0])) == 30


@pytest.mark.parametrize(("make", "draw"), CAPTURED)
@pytest.mark.once
def test_a_notebooks_generator_in_mapped_items(nb, make, draw):
    nb.run(f"{IMPORTS}rng = {make}\nf = lambda _: (time.sleep(0.002), float({draw}))[1]")
    reply = nb.run("nbpar.map(f, range(30))")
    assert len(set(reply.result)) == 30
    assert "Warning" not in reply.stderr
    runs = nb.eval("[nbpar.map(f, range(30), workers=n, seed=1) for n in (0, 1, 2)]")
    assert runs[0] == runs[1] == runs[2]
    assert len(set(runs[0])) == 30


@pytest.mark.cluster_sample
@pytest.mark.once
def test_splitting_an_unseeded_generator_is_mentioned_only_when_it_was_used(nb):
    nb.run(f"{IMPORTS}rng = np.random.default_rng()")
    assert (
        "`rng` got a separate random stream"
        in nb.run("nbpar.map(lambda _: rng.random(), 'ab')").stderr
    )
    assert nb.run("nbpar.map(lambda _: bool(rng), 'ab')").stderr == ""


@pytest.mark.once
def test_ranks_copy_a_generator_as_it_is_and_say_so(nb):
    nb.run(f"{IMPORTS}rng = np.random.default_rng(0)")
    reply = nb.run("%%nbpar --seed 3\nrng.permutation(9).tolist()")
    assert reply.result == [nb.eval("rng.permutation(9).tolist()")] * 2
    assert "every rank had the same copy of `rng`" in reply.stderr


@pytest.mark.once
def test_generators_given_as_items_keep_their_streams(nb):
    nb.run(
        f"{IMPORTS}draw = lambda g: g.random()\nmake = lambda: [np.random.default_rng(i) for i in range(4)]"
    )
    assert nb.eval("nbpar.map(draw, make(), seed=1) == list(map(draw, make()))")


@pytest.mark.once
def test_zero_workers_with_a_seed_leaves_the_notebooks_generators(nb):
    nb.run(f"{IMPORTS}rng = np.random.default_rng(0); random.seed(0)")
    nb.run("nbpar.map(lambda _: rng.random() + random.random(), 'ab', workers=0, seed=1)")
    assert nb.eval(
        "rng.random() == np.random.default_rng(0).random(), random.random() == random.Random(0).random()"
    ) == (True, True)


@pytest.mark.once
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
