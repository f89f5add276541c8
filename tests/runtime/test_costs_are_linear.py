"""These tests count the work that must not be repeated for every item."""

import pytest

pytestmark = pytest.mark.once

PARENT = """
    import itertools
    class Parent:
        pickled = 0
        def __init__(self): self.words = [str(n) for n in range(60_000)]
        def __getstate__(self):
            Parent.pickled += 1
            return vars(self)
    parent = Parent()
    pairs = [(n, parent) for n in range(600)]
"""
COMPARISONS = """
    import itertools, numpy as np
    from unittest import mock
    from nbpar.transfer.memory import segment_cache
    X = np.ones(3_000_000)
    pairs = [(n, X) for n in range(600)]
    watch = mock.patch.object(segment_cache, "equal", wraps=segment_cache.equal)
"""
FORMS = [
    "nbpar.map(lambda p: p[0], pairs)",
    "list(nbpar.imap(lambda p: p[0], pairs))",
    "nbpar.map(lambda n, _: n, range(600), itertools.repeat(pairs[0][1]))",
    "list(nbpar.imap(lambda p: p[0], ((n, big) for n, big in pairs)))",
]


@pytest.mark.parametrize(
    "form", [FORMS[0], *(pytest.param(f, marks=pytest.mark.full) for f in FORMS[1:])]
)
def test_an_object_that_all_items_hold_is_pickled_a_few_times(nb, form):
    nb.run(PARENT)
    assert nb.eval(f"{form} == list(range(600))")
    assert nb.eval("Parent.pickled") < 100


def test_an_array_that_all_items_hold_is_compared_a_few_times(nb):
    nb.run(COMPARISONS)
    for form in FORMS:
        nb.run(f"with watch as equal: assert {form} == list(range(600))")
        assert nb.eval("equal.call_count") < 100, form


def test_an_imap_still_sees_changes_to_an_array_that_all_items_hold(nb):
    nb.run(COMPARISONS + "    for last in nbpar.imap(lambda p: p[1][5], pairs): X[5] = 2")
    assert nb.eval("int(last)") == 2


@pytest.mark.parametrize(
    "make", ["random.Random", "np.random.default_rng", "np.random.RandomState"]
)
def test_many_seeded_generators_give_the_numbers_of_serial_code(nb, make):
    nb.run(
        f"""
        import copy, random, numpy as np
        generators = [{make}(n) for n in range(40)]
        bound = generators[30].random
        def draw(n):
            own, other = generators[n], copy.deepcopy(generators[-n])
            return own.random(), own.uniform(0, 1), other.random(), generators[39].random(), bound()
        def kinds(n): return type(generators[n]) is type(generators[0]), generators[n]
        """
    )
    assert nb.eval(
        "nbpar.map(draw, range(40), seed=1) == nbpar.map(draw, range(40), seed=1, workers=0)"
    )
    nb.run("found = nbpar.map(kinds, [1, 39], seed=1)")
    assert nb.eval("[(same, type(g) is type(generators[0])) for same, g in found]") == [
        (True, True),
        (False, True),
    ]
    assert not nb.run("nbpar.map(draw, range(40), seed=1);").stderr


def test_a_kept_part_of_a_result_holds_only_itself(nb):
    nb.run(
        """
        import numpy as np
        def parts(n): return np.full(100_000, n), np.full(100_000, -n), np.full(1000, n)
        def held(array):
            while getattr(array, "base", None) is not None: array = array.base
            return len(getattr(array, "obj", array))
        results = nbpar.map(parts, range(40))
        """
    )
    assert nb.eval("all((a == b).all() for n in range(40) for a, b in zip(results[n], parts(n)))")
    assert nb.eval("max(held(a) / a.nbytes for result in results for a in result)") < 1.1
