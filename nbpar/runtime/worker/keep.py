"""This module is a worker's side of `--keep`. It holds a cell's variables for later cells."""

import builtins
import contextlib
import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from nbpar.errors import warn
from nbpar.runtime.common.hooks import RankWrapper
from nbpar.runtime.common.state import STATE, KeptState
from nbpar.transfer.code.code_names import names_in


@dataclass
class Keep(RankWrapper):
    """This restores the ``held`` variables before the cell, and saves the ``names`` after it."""

    names: Sequence[str]
    held: Sequence[str]

    def call(self, function: Callable[[int], Any], cleanup: contextlib.ExitStack, rank: int) -> Any:
        namespace, kept = vars(sys.modules["__main__"]), STATE.kept
        namespace.update(kept.globals | namespace | {name: kept.values[name] for name in self.held})
        kept.values.clear()
        result = function(rank)
        for name in self.names:
            if name not in namespace:
                raise NameError(f"--keep {name}: the cell did not leave a `{name}`")
            kept.values[name] = namespace[name]
        _keep_dependencies(kept, namespace)
        _warn_of_optimizers(kept.values)
        return result


def _warn_of_optimizers(kept: dict[str, Any]) -> None:
    """Warn if a model is kept and its optimizer is not. The next cell would get a new copy."""
    if (torch := sys.modules.get("torch")) is None or STATE.run.globals is None:
        return
    models = [value for value in kept.values() if isinstance(value, torch.nn.Module)]
    parameters = {id(parameter) for model in models for parameter in model.parameters()}
    for name, value, *_ in STATE.run.globals.receiver.watched:
        groups = value.param_groups if isinstance(value, torch.optim.Optimizer) else ()
        if name not in kept and any(id(p) in parameters for g in groups for p in g["params"]):
            warn(
                f"`{name}` is not kept, so in later cells it will not train the kept model. Add it to --keep."
            )


def _keep_dependencies(kept: KeptState, namespace: dict[str, Any]) -> None:
    """Also keep the notebook's classes that the values use, and the globals that these read."""
    kept.globals.clear()
    kept.classes.clear()
    queue, seen = list(kept.values.values()), {id(namespace)}
    for obj in queue:
        if id(obj) in seen or isinstance(obj, ModuleType):
            continue
        seen.add(id(obj))
        if isinstance(obj, type):
            if obj.__module__ != "__main__":
                continue
            kept.classes.add(obj)
        elif isinstance(obj, FunctionType):
            seen |= {id(obj.__globals__), id(vars(builtins))}
            if obj.__globals__ is namespace:
                reads = {n: namespace[n] for n in names_in(obj.__code__).reads if n in namespace}
                kept.globals.update(reads)
                queue += reads.values()
        queue += filter(gc.is_tracked, gc.get_referents(obj))
