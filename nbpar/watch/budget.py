"""The budget on processes, checked before a process exists.

This protects against accidents. Code that wants to get round it can.
"""

from __future__ import annotations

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

#: How deep processes may start processes. A worker is 1, and its DataLoader's workers are 2.
MAX_DEPTH = 6
#: How many workers in a row may die, with no item finished in between.
MAX_RESTARTS = 100

_container_limit = functools.cache(cgroups.process_limit)


def default_max_procs() -> int:
    """Room for a worker on each CPU, each with a DataLoader. A container counts threads too."""
    wanted = max(128, 16 * system.granted_cpus())
    return min(wanted, max(8, (_container_limit() or 2 * wanted) // 2))


class Budget(NamedTuple):
    root: int  # the process whose descendants count
    most: int
    exempt: int  # descendants that do not count: the template and the idle workers
    depth: int


class Witness(Protocol):
    def note_here(self) -> None:
        """Remember the user's line, in case what it starts goes on to multiply."""

    def raise_alarm(self, too_deep: bool) -> None:
        """Tell the notebook, which stops the whole tree."""


@dataclass
class _State:
    budget: Budget | None = None
    witness: Witness | None = None


_state = _State()


def current() -> Budget | None:
    """The budget that binds this process. The notebook itself has none."""
    return _state.budget


def adopt(budget: Budget, witness: Witness) -> None:
    _state.budget, _state.witness = budget, witness


def reason(most: int, *, too_deep: bool) -> str:
    if too_deep:
        return f"Processes were starting processes more than {MAX_DEPTH} levels deep"
    return f"The run tried to have more than {most} processes at once"


def admit(count: int = 1) -> None:
    """Raise unless there is room for ``count`` more processes."""
    budget, witness = _state.budget, _state.witness
    if budget is None or witness is None:
        return
    witness.note_here()
    too_deep = budget.depth >= MAX_DEPTH
    if too_deep or Tree(budget.root).exceeds(budget.most + budget.exempt - count):
        witness.raise_alarm(too_deep)
        raise ForkBombError(f"{reason(budget.most, too_deep=too_deep)}, so none was started.")


def pass_up(too_deep: bool) -> None:
    """In a worker: have the enclosing run stop too, for a refusal in a run of this process's."""
    if _state.witness:
        _state.witness.raise_alarm(too_deep)


def guarded(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def checked(*args: Any, **kwargs: Any) -> Any:
        admit()
        return start(*args, **kwargs)

    return checked


def _descend() -> None:
    if _state.budget:
        _state.budget = _state.budget._replace(depth=_state.budget.depth + 1)


def _guard_processes(module: Any) -> None:
    module.BaseProcess.start = guarded(module.BaseProcess.start)


#: By module: what puts its way of starting processes under the budget.
PATCHES: dict[str, Callable[[Any], object]] = {
    "subprocess": lambda module: setattr(
        module.Popen, "_execute_child", guarded(module.Popen._execute_child)
    ),
    "multiprocessing.process": _guard_processes,
    "multiprocess.process": _guard_processes,
}


def guard_os() -> None:
    """Wrappers and not an audit hook, which would slow every `id()` and `open()` down."""
    for name in ("fork", "forkpty", "posix_spawn", "posix_spawnp", "system"):
        if start := getattr(os, name, None):
            # Also in `posix`, which is where a pickled `from os import fork` looks.
            for module in (os, sys.modules[start.__module__]):
                setattr(module, name, guarded(start))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_descend)
