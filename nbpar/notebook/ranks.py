"""This module runs a cell on every rank, and brings its values back to the notebook."""

import ast
from collections.abc import Mapping
from typing import Any

from nbpar.errors import warn
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.debugging.failed_items import LAST_FAILURES
from nbpar.runtime.jobs.job import perform
from nbpar.runtime.run import reporter, work
from nbpar.runtime.run.work import Work
from . import name_usage
from .keeping import RankSetup
from .source import Source

#: A cell that mentions one of these names is taken to split its own work.
_SPLITTERS = {"rank", "shard", "get_rank", "DistributedSampler"}


def _has_loop(node: ast.AST) -> bool:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
        return False
    is_loop = isinstance(node, (ast.For, ast.comprehension))
    return is_loop or any(map(_has_loop, ast.iter_child_nodes(node)))


class RankCell:
    """This is one run of a cell on every rank. ``outs`` has the names to bring back."""

    def __init__(
        self,
        namespace: dict[str, Any],
        source: Source,
        setup: RankSetup,
        outs: dict[str, int | None],
    ) -> None:
        self._namespace, self._source, self._outs = namespace, source, outs
        self._options, lease, wrappers, self._kept = setup
        usage = name_usage.analyse(source.tree.body, outs)
        needed = {name for name, first in usage.reads.items() if first}
        code = source.compile_with_value(source.tree.body)
        cell = Cell(*code, list(usage.reads), usage.bound - needed, outs)
        returned = frozenset(outs) | self._kept
        if cell.last_expression:
            returned |= _shown(source.tree.body[-1])
        assigned = frozenset(usage.bound - usage.updated)
        task = Task(cell, namespace, (), wrappers, returned, assigned, "the cell")
        self._ranks = work.on_every_rank(task, self._options, lease, LAST_FAILURES.note_failed_rank)

    def run(self) -> Any:
        """Set the names in `--out` and return the last expression by rank, or start a job that does."""
        own = Work(self._finish, self._ranks.driver, lambda: self._visible(self._ranks.partial()))
        return perform(lambda _: own, self._options)

    def _visible(self, results: Mapping[int, Any]) -> dict[int, Any]:
        return {rank: found if self._outs else value for rank, (value, found) in results.items()}

    def _finish(self) -> Any:
        try:
            results = self._ranks.finish()
        except BaseException as error:
            partial = vars(error).get("partial")
            if isinstance(partial, dict) and self._options.worker_count:
                partial.update(self._visible(partial))
            raise
        self._bind([found for _, found in results])
        self._advise(len(results))
        values = [value for value, _ in results]
        return values if any(value is not None for value in values) else None

    def _bind(self, by_rank: list[dict[str, Any]]) -> None:
        namespace, outs = self._namespace, self._outs
        read = name_usage.analyse(self._source.tree.body).reads if outs else {}
        replaced = [
            n for n, only in outs.items() if only is None and read.get(n) and n in namespace
        ]
        for name, only in outs.items():
            namespace[name] = [f[name] for f in by_rank] if only is None else by_rank[only][name]
        for name in replaced:
            warn(
                f"--out {name} replaced `{name}`, which this cell reads, with a list by rank, so the cell "
                f"would get that list next time. Use another name, or --out {name}@0 for one rank's value."
            )
        if outs and self._options.as_job:
            self._hint(f"the job has set {', '.join(f'`{name}`' for name in outs)}.")

    def _advise(self, ranks: int) -> None:
        assert self._ranks.driver
        source, outs, mentioned = (
            self._source,
            self._outs,
            self._ranks.driver.sender.modules.mentioned,
        )
        for name in sorted(
            {"rank", "world_size"} & mentioned & self._namespace.keys() - outs.keys()
        ):
            warn(
                f"In the workers `{name}` is nbpar's, and hides the notebook's variable of that name."
            )
        if ranks > 1 and not mentioned & _SPLITTERS and _has_loop(source.tree):
            remedy = "nbpar.shard(...)" + " or --loop" * (not self._options.as_job)
            self._hint(f"all {ranks} ranks ran the whole loop. To split it, use {remedy}.")
        if not outs and not self._kept and (last := _set_last(source)):
            self._hint(f"`{last}` was set in the workers only. To bring it back, add --out {last}")

    def _hint(self, text: str) -> None:
        reporter.choose(quiet=self._options.quiet).hint(text)


def _set_last(source: Source) -> str | None:
    """Return the name that the cell's last statement sets, which was surely meant as a result."""
    match source.tree.body:
        case [*_, ast.Assign([ast.Name(name)])] if not name.startswith("_"):
            return name
    return None


def _shown(node: ast.AST) -> set[str]:
    """Return the variables that a last expression such as ``a`` or ``a, b`` returns whole."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, (ast.Expr, ast.Tuple, ast.List, ast.Dict)):
        return {name for child in ast.iter_child_nodes(node) for name in _shown(child)}
    return set()
