"""Which side has each name, at each statement of the body."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable

from .element_reads import ElementReads

#: What is said to keep a statement in the notebook, when no variable does.
IMPLICIT = {"plt": "draws on the notebook's figure", "open": "is for a file that iterations share"}


class Ownership:
    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._symbols, self._count = symbols, len(loop.body)
        self.elements = ElementReads(loop, symbols)
        #: The top-level statement that is being written.
        self.at = 0
        #: Temporaries that pass to the notebook: before which top-level statement, and why.
        self.handovers: dict[str, tuple[int, str]] = {}
        #: Temporaries that a function kept by the notebook may read at any time.
        self.captured: set[str] = set()
        #: Names that the loop binds to figures and axes.
        self.kernel_only: set[str] = set()
        calls = (n for s in loop.body for n in syntax.own_nodes(s) if isinstance(n, ast.Call))
        self._paths = {ast.dump(_path(c)) for c in calls if _writes_common_file(c, symbols.bound)}

    def reason(self, name: str) -> str | None:
        """Why only the notebook has the name at this point."""
        since, reason = self.handovers.get(name, (self._count, ""))
        return self._symbols.carried.get(name) or (reason if since <= self.at else None)

    def needs(self, node: ast.AST) -> str | None:
        """A name that keeps the node in the notebook."""
        symbols, reads = self._symbols, syntax.reads(node)
        direct = reads | syntax.binds(node)
        names = [*sorted(direct), *sorted(symbols.through(reads) - direct)]
        kept = [name for name in names if self.reason(name)]
        if len(kept) == 1 and self.elements.suffice(node, kept[0], self.at):
            kept = []
        if kept:
            return min(kept, key=lambda name: name not in symbols.carried)
        parts = list(syntax.own_nodes(node))
        if any(map(_plots, parts)):
            return "plt"
        return "open" if any(map(self._uses_common_file, parts)) else None

    def _uses_common_file(self, node: ast.AST) -> bool:
        """The notebook writes such a file in order, so only the notebook sees it as it should be."""
        if not isinstance(node, ast.Call):
            return False
        given = [*node.args, *(k.value for k in node.keywords), getattr(node.func, "value", node)]
        named = self._paths and not self._paths.isdisjoint(map(ast.dump, given))
        return bool(named) or _writes_common_file(node, self._symbols.bound)

    def temporaries(self, names: Iterable[str]) -> list[str]:
        """Those in reach of the names that a worker still has."""
        ours = self._symbols.through(names) & self._symbols.bound - self._symbols.private
        return sorted(name for name in ours if not self.reason(name))

    def give(self, names: Iterable[str], reason: str, at: int) -> None:
        for name in names:
            if name in self._symbols.bound and not self.reason(name):
                self.handovers[name] = at, reason

    def is_work(self, node: ast.AST) -> bool:
        return self._symbols.is_work(node, self.kernel_only)

    def is_fixture(self, name: str) -> bool:
        return name in self._symbols.kernel_only or name in self.kernel_only or name in IMPLICIT


def _is_mode(node: ast.AST) -> bool:
    text = node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and set(text) <= set("rwaxbt+")


def _path(call: ast.Call) -> ast.expr:
    """The ``p`` of ``open(p, "a")``, ``frame.to_csv(p, mode="a")`` and ``p.open("a")``."""
    if call.args and not _is_mode(call.args[0]):
        return call.args[0]
    return getattr(call.func, "value", call)


def _writes_common_file(call: ast.Call, bound: set[str]) -> bool:
    opens = syntax.callee(call) == "open"
    if not opens and not syntax.callee(call).startswith("to_"):
        return False
    chosen = [k.value for k in call.keywords if k.arg == "mode"] + call.args[1 : 2 * opens]
    if any(syntax.reads(mode) & bound for mode in chosen):
        return True  # as in mode="a" if i else "w"
    modes = filter(_is_mode, [*call.args[:opens], *(n for m in chosen for n in ast.walk(m))])
    letters = "".join(map(ast.unparse, modes))
    return "a" in letters or "+" in letters or ("w" in letters and not syntax.reads(call) & bound)


def _plots(node: ast.AST) -> bool:
    """As ``df[c].hist()`` and ``counts.plot.bar()`` do."""
    match node:
        case ast.Call(ast.Attribute(_, "plot" | "hist" | "boxplot")):
            return True
        case ast.Call(ast.Attribute(ast.Attribute(_, "plot"))):
            return True
    return False
