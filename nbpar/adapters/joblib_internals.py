"""This module has what nbpar needs from joblib beyond its backend interface."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any


def is_supported(joblib: ModuleType | None) -> bool:
    """Return whether this is joblib 1.3 or newer, and its import is complete."""
    return hasattr(joblib, "parallel_config")


def replace_default(joblib: ModuleType, old: str, new: str) -> None:
    """Replace a default backend. joblib has a function that sets one, but none that reads it."""
    for name in ("DEFAULT_BACKEND", "DEFAULT_PROCESS_BACKEND"):
        if getattr(joblib.parallel, name, None) == old:
            setattr(joblib.parallel, name, new)


def tasks_in(batch: Any) -> list[Any]:
    """Return each task's function, arguments and keywords."""
    return [(function, args, kwargs) for function, args, kwargs in batch.items]


def unread_input(parallel: Any) -> Iterator[Any] | None:
    """Return the iterator from which a call reads more tasks, or None if it reads them all first."""
    unread: Iterator[Any] | None = parallel._original_iterator
    return unread


def waiting_tasks(parallel: Any) -> int:
    """Return the number of tasks that a call has read, and has not yet taken up to submit."""
    return sum(map(len, parallel._ready_batches.queue))


def leave_order_to_backend(parallel: Any) -> None:
    """Have `Parallel` wait in the backend for each batch, which may answer with any other's results.

    For unordered results it would otherwise sleep in a loop of its own, and no widget could be drawn.
    """
    parallel.return_ordered = True
