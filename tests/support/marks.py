"""This module has the marks that skip a test, and a helper that samples a table of cases."""

import ctypes
import sys

import pytest

needs = pytest.mark.needs
torch = needs("torch")
pandas = needs("pandas")
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX")
WINE = sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")


def full(*values):
    """Return a case for `parametrize` that the quick tier leaves out."""
    return pytest.param(*values, marks=pytest.mark.full)


def sampled(cases, every):
    """Return the cases for `parametrize`, with one in ``every`` left in the quick tier."""
    return [full(case) if index % every else case for index, case in enumerate(cases)]
