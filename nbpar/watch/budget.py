"""This module enforces the budget on processes, by checking it before each process is started.

A worker wraps every function that starts a process. That stops an accidental fork bomb, but code
that wants to get round it can.
"""

import functools
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from nbpar import system
from nbpar.errors import ForkBombError
from nbpar.system import cgroups
from nbpar.system.tree import Tree

#: Processes may nest this deep. A worker is at depth 1, and its DataLoader's workers are at 2.
MAX_DEPTH = 6
#: This many workers in a row may die with no item finished in between.
MAX_RESTARTS = 100

_container_limit = functools.cache(cgroups.process_limit)


def default_max_procs() -> int:
    """Allow a worker and a DataLoader for each CPU, but at most half of the container's limit."""
    wanted = max(128, 16 * system.granted_cpus())
    # The container's limit counts threads too.
    return min(wanted, max(8, (_container_limit() or 2 * wanted) // 2))


class Budget(NamedTuple):
    """This is the limit on the processes below ``root``, and how deeply this process is nested."""

    root: int
    most: int
    exempt: int  # This many descendants do not count: the template and the idle workers.
    depth: int


class BudgetListener(Protocol):
    """This is the object that is told when a worker starts a process, or is refused one."""

    def note_start_line(self) -> None:
        """Remember the user's line, in case what it starts goes on to multiply."""

    def report_refusal(self, too_deep: bool) -> None:
        """Tell the kernel, which stops the whole tree."""


@dataclass
class _State:
    budget: Budget | None = None
    listener: BudgetListener | None = None


_state = _State()


def in_force() -> Budget | None:
    """Return the budget that binds this process. The kernel has none."""
    return _state.budget


def enforce(budget: Budget, listener: BudgetListener) -> None:
    _state.budget, _state.listener = budget, listener


def reason(most: int, *, too_deep: bool) -> str:
    if too_deep:
        return f"Processes were starting processes more than {MAX_DEPTH} levels deep"
    return f"The run tried to have more than {most} processes at once"


def admit(count: int = 1) -> None:
    """Raise unless there is room for ``count`` more processes."""
    budget, listener = _state.budget, _state.listener
    if budget is None or listener is None:
        return
    listener.note_start_line()
    too_deep = budget.depth >= MAX_DEPTH
    if too_deep or Tree(budget.root).exceeds(budget.most + budget.exempt - count):
        listener.report_refusal(too_deep)
        raise ForkBombError(f"{reason(budget.most, too_deep=too_deep)}, so none was started.")


def stop_enclosing_run(too_deep: bool) -> None:
    """In a worker, make the enclosing run stop too, after a nested run was refused a process."""
    if _state.listener:
        _state.listener.report_refusal(too_deep)


def _checked(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def admit_and_start(*args: Any, **kwargs: Any) -> Any:
        admit()
        return start(*args, **kwargs)

    return admit_and_start


def _count_fork() -> None:
    if _state.budget:
        _state.budget = _state.budget._replace(depth=_state.budget.depth + 1)


def _patch_subprocess(module: Any) -> None:
    module.Popen._execute_child = _checked(module.Popen._execute_child)


def _patch_multiprocessing(module: Any) -> None:
    module.BaseProcess.start = _checked(module.BaseProcess.start)


def _patch_threadpoolctl(module: Any) -> None:
    # Before 3.7 it starts a process to find the C library, which the budget could refuse.
    # Given None, it uses the library that is already loaded.
    module.find_library = lambda name: None


#: This maps a module's name to the patch that puts its process starts under the budget.
PATCHES: dict[str, Callable[[Any], object]] = {
    "subprocess": _patch_subprocess,
    "multiprocessing.process": _patch_multiprocessing,
    "multiprocess.process": _patch_multiprocessing,
    "threadpoolctl": _patch_threadpoolctl,
}


def guard_os() -> None:
    """Wrap the functions of `os` that start processes. An audit hook would slow all code down."""
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system"):
        if start := getattr(os, name, None):
            # Patch `posix` too, which is where a pickled `from os import fork` looks.
            for module in (os, sys.modules[start.__module__]):
                setattr(module, name, _checked(start))
    system.after_fork(_count_fork)
