"""A task is what a run asks its workers to call, once for each item or rank."""

import contextlib
import difflib
import functools
import sys
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

from nbpar.errors import warn
from nbpar.transfer.code.code_names import is_users_module, names_in
from nbpar.transfer.code.variables import NOTEBOOK, Variable
from nbpar.transfer.objects.type_checks import is_instance
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers.base import Discard
from nbpar.transfer.sender import Sender
from .coroutines import completed
from .hooks import RankWrapper, TaskHooks, hooks_of
from .state import STATE


@dataclass
class Task:
    """This is a function of one item or rank, and what else must travel with it."""

    function: Callable[[Any], Any]
    #: The notebook's variables.
    namespace: dict[str, Any]
    #: The values that the user passed, each with what to call it if it has no name.
    arguments: Sequence[tuple[Any, str]] = ()
    wrappers: Sequence[RankWrapper] = ()
    #: The variables that come back to the notebook, so that no change to them is lost.
    returned: frozenset[str] = frozenset()
    #: The variables that the code sets for its own use, so that setting them loses nothing.
    assigned: frozenset[str] = frozenset()
    #: This is what a report or a job calls the task, if not by the name of its last argument.
    label: str = ""
    #: Whether the user has a way to ask for a profile of it.
    can_profile: bool = True

    @property
    def users_function(self) -> Any:
        """The function that the user passed, without its fixed arguments, or None."""
        function = self.arguments[-1][0] if self.arguments else None
        while isinstance(function, functools.partial):
            function = function.func
        return function

    @property
    def title(self) -> str:
        function = self.users_function
        if self.label or function is None:
            return self.label or "the call"
        name = type(function).__name__
        if not is_users_module(type(function).__module__):  # The user's `__getattr__` must not run.
            with contextlib.suppress(Exception):
                name = function.__name__
        return "a lambda" if name == "<lambda>" else f"`{name}`"

    def define(self, sender: Sender) -> None:
        """Pickle the function, and all that it uses, into the sender's definitions."""
        hooks = hooks_of(self.function)
        if hooks.isolated:
            sender.keeps_identity = False  # A loop has references of its own.
        variables = [v for value, name in self.arguments for v in sender.labelled(value, name)]
        sender.define((variables + hooks.variables(sender), self.function))


@dataclass
class FunctionWrapper:
    """This calls the user's function. `%nbpar debug` makes it anew, around the edited function."""

    function: Callable[..., Any]


@dataclass
class MappedFunction:
    """This calls a mapped function that takes several arguments, or a dataset's items."""

    function: Callable[..., Any]
    #: By position, the inputs that are datasets. The item holds an index into each.
    datasets: dict[int, Any]
    #: Whether each item is a tuple of arguments.
    star: bool

    def __call__(self, item: Any) -> Any:
        datasets = self.datasets
        if not self.star:
            return self.function(datasets[0][item])
        arguments = [datasets[at][v] if at in datasets else v for at, v in enumerate(item)]
        return self.function(*arguments)


@dataclass
class SpawnedFunction:
    """This calls a function with the rank as its first argument."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self, rank: int) -> Any:
        return completed(self.function(rank, *self.args))


@dataclass
class Cell(TaskHooks):
    """This runs a cell, and returns the value of its last expression and the names in `--out`."""

    PROVIDED = ("rank", "world_size", "nbpar")

    body: CodeType
    last_expression: CodeType | None
    #: The notebook's names that the cell reads, and those of them that it may set first.
    reads: list[str]
    optional: set[str]
    #: Each name to bring back, with the rank to take it from, or None for every rank.
    outs: dict[str, int | None]
    scope: Any = NOTEBOOK

    def variables(self, sender: Sender) -> list[Variable]:
        sender.provided.update(self.PROVIDED)
        sender.optional |= self.optional
        for code in filter(None, (self.body, self.last_expression)):
            sender.files.add(code.co_filename)
            sender.modules.add_names(names_in(code).mentioned, direct=True)
        return sender.variables(self.reads)

    def __call__(self, rank: int) -> Any:
        value, outs = self.execute(rank, self.scope, self.scope)
        if not Pickler(Discard()).can_pickle(value):
            kind = type(value).__name__
            warn(f"The cell's last value, a {kind}, cannot be sent; its repr is shown.")
            value = repr(value)
        return value, {name: Variable(name, out) for name, out in outs.items()}

    def execute(
        self, rank: int, scope: dict[str, Any], names: MutableMapping[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        """Run the cell with ``scope`` as its globals and ``names`` as its locals."""
        provided = rank, STATE.rank.world_size, sys.modules["nbpar"]
        for name, value in zip(self.PROVIDED, provided, strict=True):
            names[name] = value
        exec(self.body, scope, names)
        value = eval(self.last_expression, scope, names) if self.last_expression else None
        outs = {}
        for name, only in self.outs.items():
            if only not in (None, rank):
                continue
            if name not in scope:
                close = difflib.get_close_matches(name, list(scope), 1)
                guess = f". Did you mean `{close[0]}`?" if close else ""
                raise NameError(f"--out {name}: the cell did not set `{name}`{guess}")
            outs[name] = scope[name] if only is None else _without_ddp(scope[name])
        return value, outs


def _without_ddp(value: Any) -> Any:
    is_wrapped = is_instance(value, "torch.nn.parallel", "DistributedDataParallel")
    return value.module if is_wrapped else value
