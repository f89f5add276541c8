"""This module tells what a worker's context manager means for kernel statements in its block."""

import ast

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.name_usage import RESOURCES, SETTINGS

#: These managers would affect the kernel's statements, and these would not.
_INDIVISIBLE = syntax.words("suppress redirect_stdout redirect_stderr chdir patch")
_NEUTRAL = RESOURCES | {"nullcontext"}


def is_indivisible(item: ast.withitem) -> bool:
    """Return whether the manager's whole block must run on one side."""
    name = syntax.callee(item.context_expr)
    return name in _INDIVISIBLE or (name in SETTINGS and bool(item.optional_vars))


def is_mirrored(item: ast.withitem, bound: set[str]) -> bool:
    """Return whether the manager is a setting that the kernel can enter too."""
    manager = item.context_expr
    return syntax.callee(manager) in SETTINGS and not syntax.reads(manager) & bound


def is_known(item: ast.withitem, bound: set[str]) -> bool:
    """Return whether the kernel's statements are known to behave as if inside the block."""
    return syntax.callee(item.context_expr) in _NEUTRAL or is_mirrored(item, bound)


def only_stores(block: syntax.Block) -> bool:
    """Return whether the kernel's statements compute nothing, so that no setting affects them."""
    computing = ast.operator, ast.cmpop, ast.FormattedValue
    if any(isinstance(node, computing) for node in syntax.walk(*block)):
        return False
    users = (call for call in syntax.calls(*block) if not ast.unparse(call.func).startswith("__"))
    return all(syntax.callee(call) in syntax.STORING_METHODS for call in users)
