"""This module finds the notebook's names that a cell may read before it sets them."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from nbpar.transfer.code.code_names import names_in

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
#: These context managers only change a setting for their block.
SETTINGS = frozenset(
    {"no_grad", "enable_grad", "inference_mode", "set_grad_enabled", "autocast", "errstate"}
    | {"catch_warnings", "printoptions", "option_context", "localcontext"}
)
#: These only hold a resource open. Neither kind ever swallows an exception.
RESOURCES = frozenset({"open", "File", "ZipFile", "TemporaryDirectory", "closing", "load"})
#: Such a function adds to some names all those that are read by using them, as in a call.
Expand = Callable[[Iterable[str]], Iterable[str]]


@dataclass
class NameUsage:
    """This is what a block of statements does with the notebook's names."""

    #: For each name that may be read first, this says whether it is certainly unset by then.
    reads: dict[str, bool] = field(default_factory=dict)
    #: These are the names that it binds, and those of them that it updates, as in ``total += x``.
    bound: set[str] = field(default_factory=set)
    updated: set[str] = field(default_factory=set)


def names_bound(node: ast.AST) -> list[str]:
    """Return the names that this node binds, without looking at its children."""
    if isinstance(node, ast.Name):
        return [] if isinstance(node.ctx, ast.Load) else [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.MatchMapping):
        return [node.rest] if node.rest else []
    named = isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar))
    return [name] if named and (name := getattr(node, "name", None)) else []


def globals_read(node: ast.AST) -> tuple[str, ...]:
    """Return the globals that a function, class or comprehension reads, by compiling it."""
    statement = ast.Expr(node) if isinstance(node, ast.expr) else node
    assert isinstance(statement, ast.stmt)
    module = ast.fix_missing_locations(ast.Module([statement], []))
    return names_in(compile(module, "<cell>", "exec", dont_inherit=True)).reads


def callee(node: ast.AST) -> str:
    """Return the ``f`` of ``f(x)`` or ``a.f(x)``, and an empty string for any other node."""
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


class _Flow:
    """This walks statements in order. ``sure`` holds the names that are certainly bound so far."""

    def __init__(self, statements: Sequence[ast.stmt], expand: Expand) -> None:
        self.usage, self._expand = NameUsage(), expand
        self._all_bound = {n for s in statements for node in ast.walk(s) for n in names_bound(node)}

    def read(self, names: Iterable[str], sure: set[str], *, now: bool = True) -> None:
        for name in self._expand(names):
            if name not in sure:
                first = now and name not in self.usage.bound
                self.usage.reads[name] = self.usage.reads.get(name, False) or first

    def block(self, nodes: Sequence[ast.AST | None], sure: set[str]) -> set[str]:
        sure = set(sure)
        for node in filter(None, nodes):
            self._visit(node, sure)
        return sure

    def _visit(self, node: ast.AST, sure: set[str]) -> None:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            self.read([node.id], sure)
            return
        if isinstance(node, DEFINITIONS):
            # A function's body runs later, perhaps after the cell has set what it reads.
            self.read(globals_read(node), sure, now=False)
        elif isinstance(node, COMPREHENSIONS):
            self.read(globals_read(node), sure)
            walruses = (n for n in ast.walk(node) if isinstance(n, ast.NamedExpr))
            self.usage.bound.update(n.target.id for n in walruses)
        elif not self._visit_branches(node, sure):
            for child in self._in_evaluation_order(node):
                self._visit(child, sure)
        if isinstance(node, (ast.Break, ast.Continue, ast.Raise)):
            sure |= self._all_bound  # Nothing runs after a jump, so nothing is unset there.
        sure.update(names_bound(node))
        self.usage.bound.update(names_bound(node))

    def _in_evaluation_order(self, node: ast.AST) -> Iterable[ast.AST]:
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

    def _visit_branches(self, node: ast.AST, sure: set[str]) -> bool:
        """Visit a node whose parts may not all run. Return False for any other node."""
        if isinstance(node, (ast.If, ast.IfExp)):
            self._visit(node.test, sure)
            body, other = (p if isinstance(p, list) else [p] for p in (node.body, node.orelse))
            sure |= self.block(body, sure) & self.block(other, sure)
        elif isinstance(node, (ast.For, ast.While)):
            self._visit(node.iter if isinstance(node, ast.For) else node.test, sure)
            self.block([getattr(node, "target", None), *node.body], sure)
            self.block(node.orelse, sure)
        elif isinstance(node, ast.BoolOp):
            self._visit(node.values[0], sure)
            self.block(node.values[1:], sure)
        elif isinstance(node, ast.With):
            sure |= self.block(node.items, sure)
            after = self.block(node.body, sure)
            if {callee(item.context_expr) for item in node.items} <= SETTINGS | RESOURCES:
                sure |= after
        elif isinstance(node, ast.Match):
            self._visit(node.subject, sure)
            for case in node.cases:
                self.block([case.pattern, case.guard, *case.body], sure)
        elif isinstance(node, getattr(ast, "TryStar", ast.Try) | ast.Try):
            ends = [self.block([*node.body, *node.orelse], sure)]
            ends += [self.block([h.type, *h.body], {*sure, *names_bound(h)}) for h in node.handlers]
            sure |= self.block(node.finalbody, sure) | set.intersection(*ends)
        else:
            return False
        return True


def analyse(
    statements: Sequence[ast.stmt], wanted: Iterable[str] = (), *, expand: Expand = iter
) -> NameUsage:
    """Return how the statements use names, if the ``wanted`` ones are read after the last."""
    flow = _Flow(statements, expand)
    flow.read(wanted, flow.block(statements, set()))
    return flow.usage
