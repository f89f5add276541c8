"""This module is `%%nbpar --setup`. It tells an edited set-up cell from a new one."""

import argparse
import ast
from typing import Any

from IPython.core.error import UsageError

from nbpar.runtime.pool.local import POOL
from nbpar.runtime.sync.setups import SETUPS
from . import flags, name_usage
from .source import Source


def run(shell: Any, source: Source, arguments: argparse.Namespace) -> None:
    given = (name for name, value in vars(arguments).items() if value not in (None, False))
    if other := next((name for name in given if name not in ("setup", "quiet")), None):
        raise UsageError(f"--setup runs in every worker, so it cannot take {flags.flag(other)}.")
    source.refuse_magics(source.tree)
    statements, name = source.tree.body, arguments.setup
    if not statements:
        raise UsageError("The set-up cell is empty. To remove the set-ups, use %nbpar clear-setup.")
    identity = ("name", name) if name else _cell_id(shell) or _identity_by_content(source.tree)
    telling = next((s for s in statements if not _is_import(s)), statements[0])
    title = (
        f"the set-up cell {name}"
        if name
        else f"the set-up cell with `{source.line(telling.lineno)[:60]}`"
    )
    code, reads = source.compile(statements), name_usage.analyse(statements).reads
    if old := SETUPS.add(
        code, shell.user_global_ns, identity, title, ast.unparse(source.tree), reads
    ):
        POOL.replace_workers()
        if (
            isinstance(identity, frozenset)
            and old.source != ast.unparse(source.tree)
            and not arguments.quiet
        ):
            print(f"This replaces {old.title}. To keep both, name them: %%nbpar --setup NAME")


def _cell_id(shell: Any) -> object:
    """Return the id that the front end gives the running cell, if it sends one."""
    metadata = getattr(shell, "parent_header", {}).get("metadata") or {}
    found = metadata.get("cellId") or (metadata.get("colab") or {}).get("cell_id")
    return found and ("cell", found)


def _is_import(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Import | ast.ImportFrom)


def _identity_by_content(tree: ast.Module) -> object:
    """Return what a cell calls and assigns. A cell that does much the same is its earlier version."""
    own = _effects(tree)
    for setup in SETUPS.entries:
        if isinstance(setup.identity, frozenset):
            other = _effects(ast.parse(setup.source))
            if 2 * len(own & other) > min(len(own), len(other)):
                return setup.identity
    return own


def _effects(tree: ast.Module) -> frozenset[str]:
    found = set()
    only_imports = all(map(_is_import, tree.body))
    for statement in tree.body:
        for node in (
            [statement] if isinstance(statement, name_usage.DEFINITIONS) else ast.walk(statement)
        ):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                found.add(ast.unparse(node.value.func))
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                found.add(ast.unparse(node))
            elif only_imports or not isinstance(node, ast.alias):
                found.update(name_usage.names_bound(node))
    return frozenset(found or [ast.unparse(tree)])
