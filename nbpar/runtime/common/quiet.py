"""This module hides the warnings of code that nbpar runs only to look at something."""

import contextlib
import warnings
from collections.abc import Iterator

from . import interrupts


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide warnings, such as those that reading a deprecated setting would give."""
    # An interrupt while the filters are being changed would hide all the notebook's later warnings.
    with interrupts.deferred(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
