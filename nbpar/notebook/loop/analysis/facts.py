"""All that the split knows of the notebook. It holds none of the notebook's objects."""

from __future__ import annotations

import ast
from collections.abc import Container, Iterable
from dataclasses import dataclass

from . import syntax

_QUICK = syntax.LIGHT | syntax.MUTATORS | syntax.CHANGERS


@dataclass(frozen=True)
class SymbolTable:
    bound: set[str]
    private: frozenset[str]
    #: Names that an iteration may read without having set them, if a branch is skipped.
    maybe_carried: set[str]
    #: The names that only the notebook can use, each with the reason.
    carried: dict[str, str]
    #: For each name, itself and the globals that its code can use.
    links: dict[str, set[str]]
    #: The notebook's objects that its part of the loop changes.
    changed: set[str]
    #: Those of them that have no other name. A DataFrame has the columns that are attributes.
    unaliased: dict[str, set[str] | None]
    #: Figures, files and the like, and those among them that make figures and axes.
    kernel_only: set[str]
    plotters: set[str]
    #: The user's own functions and classes, and the names that a function could change.
    users: set[str]
    mutable: set[str]

    def through(self, names: Iterable[str]) -> set[str]:
        return {linked for name in names for linked in self.links.get(name, (name,))}

    def is_work(self, node: ast.AST, kernel_only: Container[str] = ()) -> bool:
        """Whether it is a call that could be slow. ``fixtures`` are those that the loop makes."""
        if not isinstance(node, ast.Call) or (name := syntax.callee(node)).startswith("__"):
            return False
        if name in _QUICK:  # The user's own function is work, whatever it is called.
            return isinstance(node.func, ast.Name) and name in self.users
        root, _ = syntax.chain(node.func) or ("", 0)
        if root == "math" and name in syntax.ELEMENTARY:
            return False
        return root not in self.kernel_only and root not in kernel_only
