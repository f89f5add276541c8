"""What a context manager in a worker means for the notebook's statements inside its block."""

from __future__ import annotations

import ast
import os
import sys
import warnings
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.name_usage import SETTINGS

#: These would bear on the notebook's statements, and these would not.
_ENCLOSING = syntax.words("suppress redirect_stdout redirect_stderr chdir patch")
_NEUTRAL = syntax.words("open File ZipFile TemporaryDirectory closing load nullcontext")


def name_of(item: ast.withitem) -> str:
    return syntax.callee(call) if isinstance(call := item.context_expr, ast.Call) else ""


def encloses(item: ast.withitem) -> bool:
    """Whether its whole block must run on one side."""
    return name_of(item) in _ENCLOSING or (name_of(item) in SETTINGS and bool(item.optional_vars))


def is_mirrored(item: ast.withitem, bound: set[str]) -> bool:
    """Whether it is a setting that the notebook can enter too."""
    return name_of(item) in SETTINGS and not syntax.reads(item.context_expr) & bound


def is_known(item: ast.withitem, bound: set[str]) -> bool:
    return name_of(item) in _NEUTRAL or is_mirrored(item, bound)


def only_stores(block: list[ast.stmt]) -> bool:
    """Whether the notebook's statements compute nothing, so that no setting bears on them."""
    for node in (part for statement in block for part in ast.walk(statement)):
        if isinstance(node, (ast.operator, ast.cmpop, ast.FormattedValue)):
            return False
        ours = isinstance(node, ast.Call) and ast.unparse(node.func).startswith("__")
        if isinstance(node, ast.Call) and not ours and syntax.callee(node) not in syntax.KEEPERS:
            return False
    return True


def are_same(before: list[Any], after: list[Any]) -> bool:
    try:
        return before == after
    except ValueError:  # An array, which can only be a new value.
        return False


def settings() -> list[Any]:
    """What arithmetic, printing and plotting depend on, besides their operands."""
    found: list[Any] = [sys.stdout, sys.stderr, os.getcwd(), [*warnings.filters]]
    if decimal := sys.modules.get("decimal"):
        context = decimal.getcontext()
        found += context.prec, context.rounding, dict(context.traps)
    if np := sys.modules.get("numpy"):
        found += np.geterr(), np.get_printoptions()
    if torch := sys.modules.get("torch"):
        found += torch.is_grad_enabled(), torch.get_default_dtype()
    if matplotlib := sys.modules.get("matplotlib"):
        found.append(dict(dict.items(matplotlib.rcParams)))
    return found
