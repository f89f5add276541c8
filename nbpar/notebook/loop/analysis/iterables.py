"""This module tells whether a loop's items can be drawn early, or twice, without any effect."""

import ast
import types
from collections.abc import Iterator
from typing import Any

from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.source import Source
from . import syntax

_PROGRESS_BARS = syntax.words("tqdm tqdm_notebook")
#: These calls give the same items again, and do nothing else.
_REPEATABLE = _PROGRESS_BARS | syntax.words(
    "enumerate zip range len reversed sorted list tuple iter items keys values iterrows "
    "itertuples product combinations permutations pairwise islice ndindex ndenumerate "
    "flatten ravel"
)
_ARRAYS = ("numpy", "ndarray flatiter"), ("torch", "Tensor"), ("pandas", "Series Index DataFrame")


def is_repeatable(node: ast.expr, namespace: dict[str, Any]) -> bool:
    """Return whether evaluating the expression again gives the same items, with no other effect."""
    values = [namespace.get(name) for name in syntax.reads(node)]
    return _REPEATABLE.issuperset(map(syntax.callee, syntax.calls(node))) and not any(
        isinstance(v, Iterator) or (callable(v) and objects.is_users(v)) for v in values
    )


def evaluate_again(source: Source, node: ast.expr, namespace: dict[str, Any]) -> Any:
    """Return the value of a repeatable expression, without its progress bars."""
    return eval(source.compile(_WithoutBars().visit(syntax.copied(node))), namespace)


class _WithoutBars(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        return node.args[0] if syntax.callee(node) in _PROGRESS_BARS and node.args else node


def is_in_memory(value: Any) -> bool:
    """Return whether drawing items from the value only reads what is already in memory."""
    kind = type(value)
    if kind.__module__ not in ("builtins", "itertools", "collections"):
        return any(objects.is_one_of(value, *kinds) for kinds in _ARRAYS)
    if kind in (types.GeneratorType, map, filter) or kind.__name__ == "callable_iterator":
        return False
    if not isinstance(value, Iterator):
        return True
    inside = objects.walk(objects.held(value), 2, lambda obj: not isinstance(obj, tuple))
    return not any(callable(p) or (isinstance(p, Iterator) and not is_in_memory(p)) for p in inside)
