"""This module tracks whether the kernel or the worker has each name, at each statement."""

import ast
import itertools
from collections.abc import Iterable, Iterator

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.symbols import SymbolTable
from .element_reads import ElementReads

#: A message blames one of these for keeping a statement in the kernel, when no variable does.
IMPLICIT = {"plt": "draws on the notebook's figure", "open": "is for a file that iterations share"}


class Ownership:
    """This knows which names only the kernel has, at the statement that is being split.

    Those are the carried names, and the temporaries that have been *handed over*: once a kernel
    statement sets or changes a temporary, the worker's copy would be stale.
    """

    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self.symbols, self.element_reads = symbols, ElementReads(loop, symbols)
        #: This is the index in the body of the statement that is being split.
        self.at = 0
        #: This gives the index of the statement before which each name is handed over, and why.
        self.handovers: dict[str, tuple[int, str]] = {}
        #: The kernel needs these at each of its statements. A function that it defines may read
        #: a temporary at any time, and the loop may stop with a copied variable as it is then.
        self.captured = symbols.bound & symbols.choices.copied
        #: The loop binds these names to figures and axes.
        self.figures: set[str] = set()
        #: These variables of a module's function are handed over, because its lines have drawn.
        self.drawn_with: set[str] = set()
        calls = (node for node in syntax.own_nodes(*loop.body) if isinstance(node, ast.Call))
        self._paths = {ast.dump(_path(c)) for c in calls if _writes_shared_file(c, symbols.bound)}
        self._drawing = {_place(call) for call in self._drawing_calls(loop)}

    def _drawing_calls(self, loop: ast.For) -> Iterator[ast.AST]:
        """Yield the outermost slow call of each statement that was seen to draw."""
        for node in syntax.own_nodes(*loop.body) if self.symbols.choices.drawing else ():
            if isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign)):
                lines = range(node.lineno, (node.end_lineno or 0) + 1)
                if not self.symbols.choices.drawing.isdisjoint(lines):
                    yield from itertools.islice(filter(self.is_work, syntax.calls(node)), 1)

    def reason(self, name: str) -> str | None:
        """Return why only the kernel has the name at this point, if that is so."""
        since, reason = self.handovers.get(name, (0, None))
        return self.symbols.carried.get(name) or (reason if since <= self.at else None)

    def needs(self, node: ast.AST) -> str | None:
        """Return a name that keeps the node in the kernel, if there is one."""
        reads = syntax.reads(node)
        direct = reads | syntax.binds(node)
        names = [*sorted(direct), *sorted(self.symbols.expand(reads) - direct)]
        kept = [name for name in names if self.reason(name)]
        if kept and not (len(kept) == 1 and self.element_reads.suffice(node, kept[0], self.at)):
            return min(kept, key=self._rank_for_blame)
        calls = [part for part in syntax.own_nodes(node) if isinstance(part, ast.Call)]
        if any(_plots(call) or _place(call) in self._drawing for call in calls):
            return "plt"
        return "open" if any(map(self._uses_shared_file, calls)) else None

    def _rank_for_blame(self, name: str) -> tuple[bool, bool]:
        """Put what draws last, since it is no fault. Before that come the carried names."""
        return self.is_drawing(name), name not in self.symbols.carried

    def _uses_shared_file(self, call: ast.Call) -> bool:
        """Return whether the call uses a file that the kernel writes in iteration order."""
        given = [*call.args, *(k.value for k in call.keywords), getattr(call.func, "value", call)]
        named = self._paths and not self._paths.isdisjoint(map(ast.dump, given))
        return bool(named) or _writes_shared_file(call, self.symbols.bound)

    def in_worker(self, names: Iterable[str]) -> list[str]:
        """Return the variables that the kernel must get from a worker in order to use the names."""
        local = self.symbols.expand(names) & self.symbols.local - self.symbols.choices.private
        return sorted(name for name in local if not self.reason(name))

    def is_work(self, node: ast.AST) -> bool:
        return self.symbols.is_work(node, self.figures)

    def is_drawing(self, name: str) -> bool:
        return name in self.symbols.figures or name == "plt" or self._comes_from_drawing(name)

    def _comes_from_drawing(self, name: str) -> bool:
        return name in self.figures or name in self.drawn_with

    def effect_behind(self, name: str) -> str | None:
        """Return what a call does that is in the kernel for this name, unless it is a variable's."""
        if name == "open":
            return "uses a file that iterations share"
        return "draws" if self.is_drawing(name) else None

    def is_kernel_only(self, name: str) -> bool:
        return (
            name in self.symbols.kernel_only or name in IMPLICIT or self._comes_from_drawing(name)
        )


def _place(node: ast.AST) -> tuple[int, ...]:
    return tuple(getattr(node, name) for name in ("lineno", "col_offset", "end_col_offset"))


def _is_mode(node: ast.AST) -> bool:
    text = node.value if isinstance(node, ast.Constant) else None
    return isinstance(text, str) and set(text) <= set("rwaxbt+")


def _path(call: ast.Call) -> ast.expr:
    """Return the ``p`` of ``open(p, "a")``, ``frame.to_csv(p, mode="a")`` or ``p.open("a")``."""
    if call.args and not _is_mode(call.args[0]):
        return call.args[0]
    return getattr(call.func, "value", call)


def _writes_shared_file(call: ast.Call, bound: set[str]) -> bool:
    """Return whether the call appends to a file, or rewrites the same one in every iteration."""
    opens = syntax.callee(call) == "open"
    if not opens and not syntax.callee(call).startswith("to_"):
        return False
    positional = call.args if opens else []
    chosen = [k.value for k in call.keywords if k.arg == "mode"] + positional[1:2]
    if syntax.reads(*chosen) & bound:
        return True  # The mode varies, as in mode="a" if i else "w".
    letters = "".join(map(ast.unparse, filter(_is_mode, [*positional[:1], *syntax.walk(*chosen)])))
    return "a" in letters or "+" in letters or ("w" in letters and not syntax.reads(call) & bound)


def _plots(call: ast.Call) -> bool:
    """Return whether the call draws, as ``df[c].hist()`` and ``counts.plot.bar()`` do."""
    match call.func:
        case ast.Attribute(_, "plot" | "hist" | "boxplot") | ast.Attribute(
            ast.Attribute(_, "plot")
        ):
            return True
        case ast.Attribute(ast.Name(name), method) if name.endswith("Display"):
            return method.startswith("from_")  # These are scikit-learn's plots.
    return False
