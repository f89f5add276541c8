"""This adapter reaches the private parts of numpy's views and masked arrays."""

import sys
from typing import Any


def root_of(array: Any) -> Any:
    """Return the array that ``array`` is a view of, or else ``array`` itself."""
    root, link = array, array.base
    while link is not None:
        if isinstance(link, sys.modules["numpy"].ndarray):
            root = link
        elif type(link).__name__ != "DummyArray":  # as_strided puts one before its source.
            break
        link = link.base
    return root


def reduce_masked(array: Any, plain: Any) -> Any:
    return _rebuild_masked, (plain, array._mask, array._fill_value, array._hardmask)


def _rebuild_masked(plain: Any, mask: Any, fill_value: Any, hard: bool) -> Any:
    import numpy.ma

    return numpy.ma.MaskedArray(plain, mask, fill_value=fill_value, hard_mask=hard)
