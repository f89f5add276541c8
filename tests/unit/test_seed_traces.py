"""These tests check that a generator's state shows whether it was seeded."""

import random

import numpy as np
import pytest

from nbpar.adapters import twister_internals
from nbpar.runtime.sync.seed_traces import is_seeded, may_be_seeded


@pytest.mark.parametrize("draws", [0, 1, 312, 313, 20_000])
@pytest.mark.parametrize("seed", [0, -7, 2**70, 1.5, "text", None])
def test_pythons_generator(seed, draws):
    generator = random.Random(seed)
    for _ in range(draws):
        generator.random()
    assert is_seeded(generator) == (seed is not None)
    assert may_be_seeded(generator) == (seed is not None or draws > 0)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState])
@pytest.mark.parametrize("seed", [0, [1, 2], None])
def test_numpys_generators(make, seed):
    assert is_seeded(make(seed)) == (seed is not None)


def test_the_twisters_are_laid_out_as_the_adapter_expects():
    generator = random.Random(0)
    assert twister_internals.state_reader(generator) != generator.getstate
    bits, words = np.random.MT19937(0), np.arange(624, dtype=np.uint32)
    bits.random_raw(3)
    twister_internals.NumpyTwister(bits).write(words.tobytes())
    assert bits.state["state"]["key"].tolist() == words.tolist()
    assert bits.state["state"]["pos"] == 624
