"""This module has the three things that nbpar needs from joblib beyond its backend interface."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

#: A task is a function, its arguments and its keywords, as `joblib.delayed` returns them.
JoblibTask = tuple[Callable[..., Any], Any, dict[str, Any]]


def is_supported(joblib: ModuleType | None) -> bool:
    """Return whether this is joblib 1.3 or newer, and its import is complete."""
    return hasattr(joblib, "parallel_config")


def replace_default(joblib: ModuleType, old: str, new: str) -> None:
    """Replace a default backend. joblib has a function that sets one, but none that reads it."""
    for name in ("DEFAULT_BACKEND", "DEFAULT_PROCESS_BACKEND"):
        if getattr(joblib.parallel, name, None) == old:
            setattr(joblib.parallel, name, new)


def tasks_in(batch: Any) -> list[JoblibTask]:
    return list(batch.items)


def leave_order_to_backend(parallel: Any) -> None:
    """Have `Parallel` wait in the backend for each batch, which may answer with any other's results.

    For unordered results it would otherwise sleep in a loop of its own, and no widget could be drawn.
    """
    parallel.return_ordered = True
