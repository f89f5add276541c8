"""Workers that belong together for longer than a call: a process group, or kept names."""

from __future__ import annotations

import builtins
import contextlib
import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from nbpar.errors import warn
from nbpar.runtime.common.hooks import Setup
from nbpar.runtime.common.state import STATE
from nbpar.runtime.pool.backend import Backend
from nbpar.runtime.pool.local import POOL, Worker
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.sender import Sender


@dataclass(eq=False)
class Team:
    setups: list[Setup] = field(default_factory=list)
    #: The names that the workers keep. While there are any, the workers stay leased.
    names: set[str] = field(default_factory=set)
    #: Of those, the ones that the workers have, which the notebook's must not replace.
    held: set[str] = field(default_factory=set)
    workers: list[Worker] = field(default_factory=list)
    #: The cluster that they are on.
    site: Backend | None = None
    #: Whether this run's workers were the team's already.
    resumed: bool = False
    _sent: set[str] = field(default_factory=set)
    _classes: list[Any] = field(default_factory=list)

    def take(self) -> list[Worker]:
        workers, self.workers, self.resumed = self.workers, [], bool(self.workers)
        return workers

    def prepare(self, sender: Sender) -> None:
        sender.provided |= self.held

    def define(self, sender: Sender, workers: Sequence[Worker]) -> None:
        # The code of kept objects reads globals that this cell may not mention.
        if variables := sender.variables((), self._sent):
            sender.define(variables)
        sender.sockets = True
        for setup in self.setups:
            sender.define(setup.among(workers))

    def holds(self, workers: list[Worker], sender: Sender, *, failed: bool) -> bool:
        """At the end of a run: whether its workers are the team's, to be kept or else killed."""
        if self.names and not failed:
            self.workers = workers
            self._sent |= sender.names_sent()
            self._classes += [
                k for k in sender.known if isinstance(k, type) and k not in self._classes
            ]
        return bool(self.names)

    def is_whole(self) -> bool:
        return bool(self.workers) and all(
            w in (self.site or POOL).leased and w.child.running() for w in self.workers
        )

    def disband(self) -> None:
        (self.site or POOL).kill(self.take())


#: In a worker: the kept values, and the globals that their code reads.
_kept: dict[str, Any] = {}
_support: dict[str, Any] = {}


def keeps_anything() -> bool:
    return bool(_kept)


@dataclass
class Keep(Setup):
    names: Sequence[str]
    held: Sequence[str]

    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        namespace = vars(sys.modules["__main__"])
        namespace.update(_support | namespace | {name: _kept[name] for name in self.held})
        _kept.clear()
        result = function(rank)
        for name in self.names:
            if name not in namespace:
                raise NameError(f"--keep {name}: the cell did not leave a `{name}`")
            _kept[name] = namespace[name]
        _find_support(namespace)
        _warn_of_orphaned_optimizers()
        return result


def _warn_of_orphaned_optimizers() -> None:
    """The next cell would get the notebook's optimizer again, which steps the notebook's model."""
    if (torch := sys.modules.get("torch")) is None:
        return
    models = [value for value in _kept.values() if isinstance(value, torch.nn.Module)]
    kept = {id(parameter) for model in models for parameter in model.parameters()}
    for name, value, *_ in STATE.run.globals.receiver.watched:
        groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else ()
        if name not in _kept and any(id(p) in kept for group in groups for p in group["params"]):
            warn(
                f"`{name}` is not kept, so in later cells it will not train the kept model. Add it to --keep."
            )


def _find_support(namespace: dict[str, Any]) -> None:
    _support.clear()
    STATE.kept.classes.clear()
    queue, seen = list(_kept.values()), {id(namespace)}
    for obj in queue:
        if id(obj) in seen or isinstance(obj, ModuleType):
            continue
        seen.add(id(obj))
        if isinstance(obj, type):
            if obj.__module__ != "__main__":
                continue
            STATE.kept.classes.add(obj)
        elif isinstance(obj, FunctionType):
            seen |= {id(obj.__globals__), id(vars(builtins))}
            if obj.__globals__ is namespace:
                reads = {n: namespace[n] for n in names_in(obj.__code__).reads if n in namespace}
                _support.update(reads)
                queue += reads.values()
        queue += filter(gc.is_tracked, gc.get_referents(obj))
