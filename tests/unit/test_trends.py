"""This test checks which series of samples count as a leak."""

import random

import pytest

from nbpar.watch.trends import Series

SHAPES = {
    "steady leak": (lambda t: 100 + 5 * t, 5),
    "leak under epochs": (
        lambda t: 100 + 2 * (t // 10 * 10) + 300 * (t % 10 > 9 or 4 < t % 10 < 5),
        2,
    ),
    "flat with noise": (lambda t: 100 + random.Random(t).random() * 30, None),
    "epochs that free all": (lambda t: 100 + 300 * (t % 2 > 1), None),
    "loaded once": (lambda t: min(100 * t, 900), None),
    "one step": (lambda t: 100 + 500 * (t > 118), None),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_only_lasting_growth_is_a_trend(shape):
    curve, rate = SHAPES[shape]
    series = Series()
    for tick in range(600):
        series.add(tick / 5, int(curve(tick / 5)))
    assert series.climb(24) == (pytest.approx(rate, rel=0.35) if rate else None)
