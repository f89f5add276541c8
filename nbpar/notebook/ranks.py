"""This module runs a cell on every rank, and brings its values back to the notebook."""

import ast
from typing import Any

from nbpar.errors import warn
from nbpar.runtime.common.tasks import Cell, Task
from nbpar.runtime.run import jobs, reporter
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


def run(
    namespace: dict[str, Any], source: Source, setup: RankSetup, outs: dict[str, int | None]
) -> Any:
    """Run the cell, set the names in ``outs``, and return its last expression by rank."""
    options, lease, wrappers, kept = setup
    usage = name_usage.analyse(source.tree.body, outs)
    needed = {name for name, first in usage.reads.items() if first}
    code = source.compile_with_value(source.tree.body)
    cell = Cell(*code, list(usage.reads), usage.bound - needed, outs)
    returned = frozenset(outs) | kept
    if cell.last_expression:
        returned |= _shown(source.tree.body[-1])
    task = Task(cell, namespace, (), wrappers, returned, frozenset(usage.bound - usage.updated))
    try:
        results, mentioned = jobs.on_every_rank(task, options, lease)
    except BaseException as error:
        partial = vars(error).get("partial")
        if isinstance(partial, dict) and options.worker_count:
            for rank, (value, found) in partial.items():
                partial[rank] = found if outs else value
        raise

    read = name_usage.analyse(source.tree.body).reads if outs else {}
    replaced = [n for n, only in outs.items() if only is None and read.get(n) and n in namespace]
    for name, only in outs.items():
        by_rank = (found[name] for _, found in results)
        namespace[name] = list(by_rank) if only is None else results[only][1][name]
    for name in replaced:
        warn(
            f"--out {name} replaced `{name}`, which this cell reads, with a list by rank, so the cell "
            f"would get that list next time. Use another name, or --out {name}@0 for one rank's value."
        )
    for name in sorted({"rank", "world_size"} & mentioned & namespace.keys() - outs.keys()):
        warn(f"In the workers `{name}` is nbpar's, and hides the notebook's variable of that name.")
    if len(results) > 1 and not mentioned & _SPLITTERS and _has_loop(source.tree):
        text = f"all {len(results)} ranks ran the whole loop. To split it, use nbpar.shard(...)"
        reporter.choose(quiet=options.quiet).hint(f"{text} or --loop.")
    if not outs and not kept and (last := _set_last(source)):
        text = f"`{last}` was set in the workers only. To bring it back, add --out {last}"
        reporter.choose(quiet=options.quiet).hint(text)
    values = [value for value, _ in results]
    return values if any(value is not None for value in values) else None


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
