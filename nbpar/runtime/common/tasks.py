"""What a worker can be asked to call, once for each item or rank."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.code.code_names import names_in
from nbpar.transfer.code.variables import NOTEBOOK, Variable
from nbpar.transfer.pickler import Discard, Pickler
from nbpar.transfer.sender import Sender

from . import current_rank
from .hooks import TaskHooks, hooks_of


@dataclass
class Task:
    """A function of one item or rank, and what else must travel with it."""

    function: Callable[[Any], Any]
    namespace: dict[str, Any]
    #: The values that the user passed, each with what to call it if it has no name.
    arguments: list[tuple[Any, str]] = field(default_factory=list)
    #: Variables whose change, or whose rebinding, is not worth a warning.
    returned: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()

    def define(self, sender: Sender) -> None:
        variables = [v for value, name in self.arguments for v in sender.labelled(value, name)]
        sender.define((variables + hooks_of(self.function).variables(sender), self.function))


@dataclass
class Apply:
    """Calls a mapped function that takes several arguments, or a dataset's items."""

    function: Callable[..., Any]
    datasets: dict[int, Any]
    star: bool

    def __call__(self, item: Any) -> Any:
        if not self.star:
            return self.function(self.datasets[0][item])
        datasets = self.datasets
        return self.function(
            *[datasets[at][v] if at in datasets else v for at, v in enumerate(item)]
        )


@dataclass
class Spawned:
    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, rank: int) -> Any:
        return self.function(rank, *self.args)


@dataclass
class Cell(TaskHooks):
    """Runs a cell. Returns its last expression's value and the names that were asked for."""

    PROVIDED = ("rank", "world_size", "nbpar")

    body: CodeType
    last: CodeType | None
    #: The notebook's names that the cell needs, and those that it may set before it needs them.
    reads: list[str]
    optional: set[str]
    #: Each name to bring back, from one rank or (None) from all.
    outs: dict[str, int | None]
    scope: Any = NOTEBOOK

    def variables(self, sender: Sender) -> list[Variable]:
        sender.provided.update(self.PROVIDED)
        sender.optional |= self.optional
        quoted: list[str] = []
        for code in filter(None, (self.body, self.last)):
            sender.files.add(code.co_filename)
            sender.modules.add_names(names_in(code).mentioned, direct=True)
            quoted += names_in(code).quoted
        return sender.variables(self.reads, quoted)

    def __call__(self, rank: int) -> Any:
        value, outs = self.execute(rank, self.scope, self.scope)
        if not Pickler(Discard()).can_pickle(value):
            warn(
                f"The cell's last value, a {type(value).__name__}, cannot be sent; its repr is shown."
            )
            value = repr(value)
        return value, {name: Variable(name, out) for name, out in outs.items()}

    def execute(
        self, rank: int, scope: dict[str, Any], names: MutableMapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        provided = rank, current_rank.current().world_size, sys.modules["nbpar"]
        for name, value in zip(self.PROVIDED, provided, strict=True):
            names[name] = value
        exec(self.body, scope, names)
        value = eval(self.last, scope, names) if self.last else None
        outs = {}
        for name, only in self.outs.items():
            if only not in (None, rank):
                continue
            if name not in scope:
                close = difflib.get_close_matches(name, list(scope), 1)
                guess = f". Did you mean `{close[0]}`?" if close else ""
                raise NameError(f"--out {name}: the cell did not set `{name}`{guess}")
            outs[name] = scope[name] if only is None else _unwrapped(scope[name])
        return value, outs


def _unwrapped(value: Any) -> Any:
    wrapper = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", ())
    return value.module if isinstance(value, wrapper) else value
