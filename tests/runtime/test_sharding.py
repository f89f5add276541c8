"""These tests check how `nbpar.shard` divides a sequence among the ranks."""

import pytest

pytestmark = pytest.mark.once


@pytest.mark.parametrize("length", [0, 2, 7])
def test_shards_cover_everything_once(nb, length):
    nb.run(
        f"""
        import numpy as np
        n = {length}
        class Squares:
            def __len__(self): return n
            def __getitem__(self, i): return i
        """
    )
    nb.run(
        """
        %%nbpar -n 3 --out parts
        inputs = range(n), list(range(n)), np.arange(n), Squares(), dict.fromkeys(range(n)), iter(range(n))
        parts = [[int(v) for v in nbpar.shard(seq)] for seq in inputs]
        """
    )
    for kind in zip(*nb.eval("parts"), strict=True):
        assert sorted(v for part in kind for v in part) == list(range(length))
        assert max(map(len, kind)) - min(map(len, kind)) <= 1


def test_shard_is_everything_outside_a_rank(nb):
    assert nb.eval("nbpar.shard([1, 2]), nbpar.map(nbpar.shard, [[1, 2]] * 2)") == (
        [1, 2],
        [[1, 2]] * 2,
    )


@pytest.mark.cluster_sample
def test_ranks_agree_on_the_order_of_a_set(nb):
    first, second = nb.eval("%%nbpar\nlist({str(i) for i in range(50)}), rank")
    assert first[0] == second[0]
    assert "sorted" in nb.fail("nbpar.shard({1, 2})", "TypeError").message


@pytest.mark.parametrize(
    "kind", ["range(11)", "dict.fromkeys(range(11))", "__import__('numpy').arange(11)"]
)
def test_shuffled_and_even_shards(nb, kind):
    def parts(options):
        return nb.eval(f"%%nbpar -n 3\n[int(i) for i in nbpar.shard({kind}, {options})]")

    first = parts("shuffle=True, seed=1")
    assert sorted(i for part in first for i in part) == list(range(11))
    assert parts("shuffle=True, seed=1") == first != parts("shuffle=True, seed=1, epoch=1")
    even = parts("shuffle=True, even=True")
    assert [len(part) for part in even] == [3] * 3
    assert len({i for part in even for i in part}) == 9


def test_an_iterator_can_be_even_but_not_shuffled(nb):
    assert nb.eval("%%nbpar\nlist(nbpar.shard(iter(range(5)), even=True))") == [[0, 2], [1, 3]]
    assert "list(items)" in nb.fail("nbpar.shard(iter([]), shuffle=True)", "TypeError").message


@pytest.mark.parametrize("items", ["np.random.permutation(64)", "random.sample(range(64), 64)"])
def test_ranks_that_shard_different_orders(nb, items):
    nb.run(f"import random, numpy as np\nsame = {items}")
    assert "shuffle=True" in nb.run(f"%%nbpar --seed 0\nlen(nbpar.shard({items}))").stderr
    assert nb.run("%%nbpar\nlen(nbpar.shard(same))").stderr == ""
