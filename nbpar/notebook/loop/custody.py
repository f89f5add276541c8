"""Which side has each name, at each statement of the body."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from . import syntax
from .elements import Elements
from .facts import Facts

#: What is said to keep a statement in the notebook, when no variable does.
IMPLICIT = {"plt": "draws on the notebook's figure", "open": "is for a file that iterations share"}


class Custody:
    def __init__(self, loop: ast.For, facts: Facts) -> None:
        self._facts, self._count = facts, len(loop.body)
        self.elements = Elements(loop, facts)
        #: The top-level statement that is being written.
        self.at = 0
        #: Temporaries that pass to the notebook: before which top-level statement, and why.
        self.passes: dict[str, tuple[int, str]] = {}
        #: Temporaries that a function kept by the notebook may read at any time.
        self.captured: set[str] = set()
        #: Names that the loop binds to figures and axes.
        self.fixtures: set[str] = set()

    def reason(self, name: str) -> str | None:
        """Why only the notebook has the name at this point."""
        since, reason = self.passes.get(name, (self._count, ""))
        return self._facts.carried.get(name) or (reason if since <= self.at else None)

    def needs(self, node: ast.AST) -> str | None:
        """A name that keeps the node in the notebook."""
        facts, reads = self._facts, syntax.reads(node)
        direct = reads | syntax.binds(node)
        names = [*sorted(direct), *sorted(facts.through(reads) - direct)]
        kept = [name for name in names if self.reason(name)]
        if len(kept) == 1 and self.elements.suffice(node, kept[0], self.at):
            kept = []
        if kept:
            return min(kept, key=lambda name: name not in facts.carried)
        parts = list(syntax.own_nodes(node))
        if any(map(_plots, parts)):
            return "plt"
        return "open" if any(map(self._writes_common_file, parts)) else None

    def _writes_common_file(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        opens = syntax.callee(node) == "open"
        if not opens and not syntax.callee(node).startswith("to_"):
            return False
        given = [*node.args[: 2 * opens], *(k.value for k in node.keywords if k.arg == "mode")]
        modes = [n.value for n in given if isinstance(n, ast.Constant) and isinstance(n.value, str)]
        letters = "".join(mode for mode in modes if set(mode) <= set("rwaxbt+"))
        varies = syntax.reads(node) & self._facts.bound
        return "a" in letters or "+" in letters or ("w" in letters and not varies)

    def temporaries(self, names: Iterable[str]) -> list[str]:
        """Those in reach of the names that a worker still has."""
        ours = self._facts.through(names) & self._facts.bound - self._facts.private
        return sorted(name for name in ours if not self.reason(name))

    def give(self, names: Iterable[str], reason: str, at: int) -> None:
        for name in names:
            if name in self._facts.bound and not self.reason(name):
                self.passes[name] = at, reason

    def is_work(self, node: ast.AST) -> bool:
        return self._facts.is_work(node, self.fixtures)

    def is_fixture(self, name: str) -> bool:
        return name in self._facts.fixtures or name in self.fixtures or name in IMPLICIT


def _plots(node: ast.AST) -> bool:
    """As ``df[c].hist()`` and ``counts.plot.bar()`` do."""
    match node:
        case ast.Call(ast.Attribute(_, "plot" | "hist" | "boxplot")):
            return True
        case ast.Call(ast.Attribute(ast.Attribute(_, "plot"))):
            return True
    return False
