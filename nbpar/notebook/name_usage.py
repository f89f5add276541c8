"""Which of the notebook's names a cell needs: those that it may read before setting them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nbpar.transfer.code.code_names import names_in

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
#: Context managers that only change a setting for their block.
SETTINGS = frozenset(
    {"no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "autocast", "errstate"}
    | {"catch_warnings", "printoptions", "option_context", "localcontext"}
)
_TRANSPARENT = SETTINGS | {"open", "File", "ZipFile", "TemporaryDirectory", "closing", "load"}
_Through = Callable[[Iterable[str]], Iterable[str]]


@dataclass
class Usage:
    #: Each name that may be read first, and whether it certainly has not been set by then.
    reads: dict[str, bool] = field(default_factory=dict)
    #: Names that the cell binds, and those of them that it updates, as in ``total += x``.
    bound: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)


def names_bound(node: ast.AST) -> list[str]:
    """The names that this node itself binds."""
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.MatchMapping):
        return [node.rest] if node.rest else []
    named = (
        ast.FunctionDef,
        ast.AsyncFunctionDef,
        ast.ClassDef,
        ast.ExceptHandler,
        ast.MatchAs,
        ast.MatchStar,
    )
    return [node.name] if isinstance(node, named) and node.name else []


def globals_read(node: ast.AST) -> tuple[str, ...]:
    """The globals that a function, class or comprehension reads, by Python's own scoping."""
    if isinstance(node, ast.expr):
        node = ast.Expr(node)
    assert isinstance(node, ast.stmt)
    module = ast.fix_missing_locations(ast.Module([node], []))
    return names_in(compile(module, "<cell>", "exec", dont_inherit=True)).reads


class _Flow:
    """Walks statements in order, carrying the set of names that are certainly bound."""

    def __init__(self, through: _Through) -> None:
        self.usage = Usage()
        self.through = through
        #: Every name bound anywhere. After a jump they all count as bound, as nothing runs there.
        self.everything: set[str] = set()

    def read(self, names: Iterable[str], sure: set[str], *, now: bool = True) -> None:
        for name in self.through(names):
            if name not in sure:
                first = now and name not in self.usage.bound
                self.usage.reads[name] = self.usage.reads.get(name, False) or first

    def block(self, nodes: Sequence[ast.AST | None], sure: set[str]) -> set[str]:
        sure = set(sure)
        for node in filter(None, nodes):
            self.visit(node, sure)
        return sure

    def visit(self, node: ast.AST, sure: set[str]) -> None:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            self.read([node.id], sure)
            return
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef, *_COMPREHENSIONS)):
            # A function's body runs later, perhaps after the cell has set what it reads.
            self.read(globals_read(node), sure, now=isinstance(node, _COMPREHENSIONS))
            walruses = (n for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
            self.usage.bound.update(
                n.target.id for n in walruses if isinstance(node, _COMPREHENSIONS)
            )
        elif not self.branching(node, sure):
            for child in self.in_order(node):
                self.visit(child, sure)
        if isinstance(node, (ast.Break, ast.Continue, ast.Raise)):
            sure |= self.everything
        sure.update(names_bound(node))
        self.usage.bound.update(names_bound(node))

    def in_order(self, node: ast.AST) -> Iterable[ast.AST]:
        if isinstance(node, ast.Assign):
            return [node.value, *node.targets]
        if isinstance(node, ast.NamedExpr):
            return [node.value, node.target]
        if isinstance(node, ast.AnnAssign):
            return [node.value, node.target, node.annotation] if node.value else [node.annotation]
        if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            self.usage.updated.add(node.target.id)
            return [ast.Name(node.target.id, ast.Load()), node.value, node.target]
        if isinstance(node, ast.Dict):
            return [n for pair in zip(node.keys, node.values, strict=True) for n in pair if n]
        return ast.iter_child_nodes(node)

    def branching(self, node: ast.AST, sure: set[str]) -> bool:
        """Handles the nodes whose parts may not all run."""
        if isinstance(node, (ast.If, ast.IfExp)):
            self.visit(node.test, sure)
            body, other = (p if isinstance(p, list) else [p] for p in (node.body, node.orelse))
            sure |= self.block(body, sure) & self.block(other, sure)
        elif isinstance(node, ast.For):
            self.visit(node.iter, sure)
            self.block([node.target, *node.body], sure)
            self.block(node.orelse, sure)
        elif isinstance(node, ast.While):
            self.visit(node.test, sure)
            self.block(node.body, sure)
            self.block(node.orelse, sure)
        elif isinstance(node, ast.BoolOp):
            self.visit(node.values[0], sure)
            self.block(node.values[1:], sure)
        elif isinstance(node, ast.With):
            for item in node.items:
                self.visit(item, sure)
            after = self.block(node.body, sure)
            if all(_never_swallows(item.context_expr) for item in node.items):
                sure |= after
        elif isinstance(node, ast.Match):
            self.visit(node.subject, sure)
            for case in node.cases:
                self.block([case.pattern, case.guard, *case.body], sure)
        elif isinstance(node, getattr(ast, "TryStar", ast.Try) | ast.Try):
            ends = [self.block([*node.body, *node.orelse], sure)]
            ends += [
                self.block([h.type, *h.body], sure | set(names_bound(h))) for h in node.handlers
            ]
            sure |= self.block(node.finalbody, sure) | set.intersection(*ends)
        else:
            return False
        return True


def _never_swallows(manager: ast.expr) -> bool:
    """Whether a context manager is one of the usual ones, which let exceptions through."""
    function = getattr(manager, "func", None)
    return (getattr(function, "attr", None) or getattr(function, "id", None)) in _TRANSPARENT


def analyse(
    statements: Sequence[ast.stmt], wanted: Iterable[str] = (), *, through: _Through = iter
) -> Usage:
    """``wanted`` are names that are read after the last statement.

    ``through`` gives all the names that are read by using some names, as by calling a function.
    """
    flow = _Flow(through)
    flow.everything = {n for s in statements for node in ast.walk(s) for n in names_bound(node)}
    flow.read(wanted, flow.block(statements, set()))
    return flow.usage
