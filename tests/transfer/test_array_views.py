"""These tests send random views of random dtypes to real workers and back."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support import marks
from support.adapter_table import has_version

import nbpar

# These lie around each size at which the transfer changes its method.
SHAPES = st.sampled_from([(6,), (3, 4, 5), (40, 30), (70, 20, 9), (700, 300)])

DTYPES = st.one_of(
    arrays.scalar_dtypes(), arrays.unicode_string_dtypes(max_len=3), arrays.array_dtypes(max_size=2)
)

TORCH_DTYPES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "complex128",
    "float8_e5m2",
]


@pytest.fixture(autouse=True)
def _workers(start, monkeypatch):
    monkeypatch.setenv("NBPAR_START", start)
    yield
    nbpar.shutdown()


def draw_views(data, base, steps):
    views = []
    for _ in range(data.draw(st.integers(1, 3))):
        index = []
        for n in base.shape:
            first = data.draw(st.integers(0, n - 1))
            index.append(
                slice(first, data.draw(st.sampled_from([None, first + 1])), data.draw(steps))
            )
        view = base[tuple(index)]
        views.append(view.swapaxes(0, -1) if data.draw(st.booleans()) else view)
    return views


def raw(view):
    if not isinstance(view, np.ndarray):
        import torch

        return raw(torch.empty(view.shape, dtype=view.dtype).copy_(view).view(torch.uint8).numpy())
    return view.view(f"V{view.itemsize}").tobytes()


def describe(views):
    """Return each view's contents, before and after each other view is overwritten."""
    facts = [(tuple(view.shape), str(view.dtype), raw(view)) for view in views]
    for view in views:
        view[...] = np.zeros((), view.dtype) if isinstance(view, np.ndarray) else 0
        facts.append([raw(other) for other in views])
    return facts


def check(views):
    [returned] = nbpar.map(lambda same: same, [views], workers=1)
    [described] = nbpar.map(describe, [views], workers=1)

    assert described == describe(returned) == describe(views)


@pytest.mark.parametrize("count", [30, marks.full(150)])
def test_numpy_views(count):
    @settings(max_examples=count)
    @given(SHAPES, DTYPES, st.data())
    def check_each(shape, dtype, data):
        noise = np.random.default_rng(0).integers(1, 100, np.prod(shape) * dtype.itemsize, np.uint8)
        base = noise.view(dtype).reshape(shape, order=data.draw(st.sampled_from("CF")))
        check(draw_views(data, base, st.sampled_from([1, 1, 2, 7, -1, -3])))

    check_each()


@marks.torch
@pytest.mark.full
@settings(max_examples=100)
@given(SHAPES, st.sampled_from(TORCH_DTYPES), st.data())
def test_torch_views(shape, dtype, data):
    import torch

    assume("float8" not in dtype or has_version("torch", 2, 5))  # Torch 2.4 cannot fill these.
    base = (torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 90 + 1).to(
        getattr(torch, dtype)
    )
    views = draw_views(data, base, st.sampled_from([1, 1, 2, 7]))
    if data.draw(st.booleans()):
        # This numpy view of the same bytes may start in the middle of an element.
        views.append(base.view(torch.uint8).numpy().ravel()[data.draw(st.integers(0, 5)) :])
    check(views)
