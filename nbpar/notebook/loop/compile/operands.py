"""Takes out of one of the notebook's statements the parts that a worker can evaluate."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable
from nbpar.notebook.loop.analysis.syntax import expression, template

from . import with_blocks

_CONSUMERS = syntax.words("extend extendleft update writelines writerows")


@dataclass
class Operands:
    _symbols: SymbolTable
    _line: int
    #: The name that keeps a node in the notebook, and a node as the workers will have it.
    _needs: Callable[[ast.AST], str | None]
    _operand: Callable[[ast.expr], ast.expr]
    #: The workers' statements, which record the operands.
    records: list[ast.stmt] = field(default_factory=list)

    def rewrite(self, node: ast.stmt) -> ast.stmt:
        """Replaces what is certain to be evaluated, in the order in which Python does it."""
        fields: dict[type, tuple[str, ...]] = {
            ast.Expr: ("value",),
            ast.Assign: ("value", "targets"),
            ast.AugAssign: ("target", "value"),
            ast.Delete: ("targets",),
            ast.If: ("test",),
            ast.Assert: ("test",),
            ast.For: ("iter",),
            ast.Match: ("subject",),
            ast.Raise: ("exc", "cause"),
        }
        self._lift_fields(node, fields.get(type(node), ()))
        if isinstance(node, ast.With):
            # A manager is seldom fit to travel, and making one may already take effect.
            manager = node.items[0].context_expr
            if with_blocks.encloses(node.items[0]):
                node.items[0].context_expr = self._lift(manager)
            else:
                self._lift_inside(manager)
        return node

    def _lift_fields(self, node: ast.AST, names: Iterable[str]) -> None:
        for name in names:
            value = getattr(node, name)
            if isinstance(value, list):
                setattr(node, name, [part and self._lift(part) for part in value])
            elif value is not None:
                setattr(node, name, self._lift(value))

    def _lift(self, node: ast.expr, *, drained: bool = False) -> ast.expr:
        if self._can_lift(node, drained):
            value = self._operand(node)
            if drained:
                value = expression("__io.drain(VALUE)", node, VALUE=value)
            form = f"__record(__io.operand(VALUE, {self._line}))"
            self.records += template(form, node, VALUE=value)
            if walruses := sorted(syntax.binds(node)):
                self.records += template(f"__record(__io.lend({walruses!r}, {self._line}))", node)
                return expression("(__take(), __put(__take()))[0]", node)
            return expression("__take()", node)
        self._lift_inside(node)
        return node

    def _lift_inside(self, node: ast.expr) -> None:
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute):
                self._lift_fields(node.func, ("value",))
            consumes = syntax.callee(node) in _CONSUMERS and len(node.args) == 1
            node.args = [self._lift(argument, drained=consumes) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = self._lift(keyword.value)
        elif isinstance(node, ast.BoolOp):
            node.values[0] = self._lift(node.values[0])
        elif isinstance(node, ast.IfExp):
            node.test = self._lift(node.test)
        elif isinstance(node, ast.Compare):
            node.left = self._lift(node.left)
            node.comparators[0] = self._lift(node.comparators[0])
        elif isinstance(node, ast.Dict):
            for at, key in enumerate(node.keys):
                node.keys[at] = key and self._lift(key)
                node.values[at] = self._lift(node.values[at])
        elif isinstance(node, ast.FormattedValue):
            node.value = self._lift(node.value)
        elif not isinstance(node, syntax.SCOPES):
            parts = {n: getattr(node, n, None) for n in node._fields}
            inside = [
                name
                for name, part in parts.items()
                if isinstance(part, ast.expr) or (isinstance(part, list) and name != "ops")
            ]
            self._lift_fields(node, inside)

    def _can_lift(self, node: ast.expr, drained: bool) -> bool:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        if isinstance(node, (ast.Starred, ast.Slice, ast.FormattedValue, ast.Lambda)):
            return False
        if type(node).__name__ == "Interpolation" or self._needs(node):
            return False
        if isinstance(node, ast.GeneratorExp) and not drained:
            return False
        if isinstance(node, (ast.Tuple, ast.List)) and any(
            isinstance(part, (ast.Slice, ast.Lambda)) for part in node.elts
        ):
            return False
        names = self._symbols.through(syntax.reads(node))
        calls = any(isinstance(n, (ast.Call, ast.NamedExpr, ast.BinOp)) for n in ast.walk(node))
        return calls or bool(names & (self._symbols.bound | self._symbols.private))
