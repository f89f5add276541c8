"""These tests check that a generator's state shows whether it was seeded."""

import random

import numpy as np
import pytest

from nbpar.runtime.sync import streams
from nbpar.runtime.sync.seed_traces import is_seeded


@pytest.mark.parametrize("draws", [0, 1, 312, 313, 20_000])
@pytest.mark.parametrize("seed", [0, -7, 2**70, 1.5, "text", None])
def test_pythons_global_generator(seed, draws):
    state = random.getstate()
    try:
        random.seed(seed)
        for _ in range(draws):
            random.random()
        assert bool(is_seeded(random.random.__self__)) == (seed is not None)
    finally:
        random.setstate(state)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("seed", [0, [1, 2], None])
def test_numpys_generators(make, seed):
    assert is_seeded(make(seed)) == (seed is not None)


@pytest.mark.parametrize(
    ("make", "normal"),
    [
        (random.Random, lambda g: g.gauss(0, 1)),
        (np.random.RandomState, lambda g: g.normal()),
        (np.random.default_rng, lambda g: g.normal()),
    ],
)
def test_a_stream_depends_only_on_its_index_and_shows_its_use(make, normal):
    stream = streams.for_generator(generator := make(0), 7)
    stream.watch(3)
    assert not stream.was_used()
    stream.watch(3)
    first = normal(generator)  # This may hold a second number over, which the next start must drop.
    assert stream.was_used()
    assert not stream.has_own_seed()
    stream.start(4)
    assert normal(generator) != first
    stream.start(3)
    assert normal(generator) == first
