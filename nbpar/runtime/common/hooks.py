"""How the layers above the runtime take part in a worker's run."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nbpar.runtime.pool.local import Worker
    from nbpar.transfer.code.variables import Variable
    from nbpar.transfer.receiver import Receiver
    from nbpar.transfer.sender import Sender

#: By module: what every worker does as soon as that module is imported.
ON_IMPORT: dict[str, Callable[[Any], object]] = {}


class TaskHooks:
    """A task's function that takes part in more than its calls. The defaults do nothing."""

    #: Whether a change to the notebook's variables is a lost write, to be warned of. It is not
    #: where a worker is meant to keep state, or where the function looks for changes itself.
    loses_writes = True
    #: Whether writes to `nbpar.share`'s arrays stay in the worker.
    isolated = False
    #: In a worker: its slot's fields, of which ``fields[ITEM]`` is the current item's index.
    fields: Any

    @property
    def chunk_overhead(self) -> float:
        """The seconds that `seal` takes for a chunk of any length. Chunks are sized to dwarf it."""
        return 0.0

    def variables(self, sender: Sender) -> list[Variable]:
        """In the notebook: what must travel with it."""
        return []

    def arrive(self, receiver: Receiver, cleanup: contextlib.ExitStack) -> None:
        """In a worker, before any item. ``cleanup`` unwinds when the run ends."""

    def begin(self, start: int) -> Callable[[Any], Any] | None:
        """What to call on the items from index ``start`` on, if not the function itself."""
        return None

    def seal(self, results: list[Any]) -> None:
        """A chunk is over. Its results may still be changed."""


def hooks_of(function: object) -> TaskHooks:
    return function if isinstance(function, TaskHooks) else TaskHooks()


class Setup(abc.ABC):
    """Surrounds a rank's call."""

    def among(self, workers: Sequence[Worker]) -> Setup:
        """In the notebook: what to send, now that the workers are known."""
        return self

    @abc.abstractmethod
    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        """``cleanup`` unwinds when every rank has finished."""
