"""This module defines what a scheduler says of an item that has failed for good."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple


class FailedCall(NamedTuple):
    """This is one call of a mapped function, on an item or on a batch, that has no tries left."""

    start: int
    items: Sequence[Any]
    name: str
    error: BaseException
    #: How often it had failed before, and the seeds that the notebook gave its run.
    tries: int
    notebook_seeds: Mapping[str, int]


FailureListener = Callable[[FailedCall], None]
