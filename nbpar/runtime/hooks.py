"""How the layers above the runtime take part in a worker's run."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .pool import Worker

#: By module: what every worker does as soon as that module is imported.
ON_IMPORT: dict[str, Callable[[Any], object]] = {}


class Resident:
    """A task's function whose worker is meant to keep state, so that its writes are not lost ones."""

    def settle(self) -> None:
        """Runs once in each worker, before it is given anything."""


class Setup(abc.ABC):
    """Surrounds a rank's call."""

    def among(self, workers: Sequence[Worker]) -> Setup:
        """In the notebook: what to send, now that the workers are known."""
        return self

    @abc.abstractmethod
    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        """``cleanup`` unwinds when every rank has finished."""
