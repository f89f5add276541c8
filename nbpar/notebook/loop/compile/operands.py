"""This module takes out of a kernel statement the operands that a worker can evaluate."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.syntax import expression, template
from . import with_blocks
from .ownership import Ownership

#: These methods only iterate over their argument, so an iterator can be sent as its items.
_CONSUMERS = syntax.words("extend extendleft update writelines writerows")
#: These fields of a statement are certain to be evaluated, and in this order.
_EVALUATED: dict[type, tuple[str, ...]] = {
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


@dataclass
class OperandLifter:
    """This rewrites one statement, as ``total += slow(x)`` becomes ``total += __read()``."""

    _ownership: Ownership
    _line: int
    _to_workers: Callable[[ast.expr], ast.expr]
    #: These are the workers' statements that record the operands.
    records: list[ast.stmt] = field(default_factory=list)

    def rewrite(self, node: ast.stmt) -> None:
        self._lift_fields(node, _EVALUATED.get(type(node), ()))
        if isinstance(node, ast.With):
            if with_blocks.is_indivisible(first := node.items[0]):
                first.context_expr = self._lift(first.context_expr)
            else:  # A manager can seldom be sent, and making one may already take effect.
                self._lift_inside(first.context_expr)

    def _lift_fields(self, node: ast.AST, names: Iterable[str]) -> None:
        for name in names:
            value = getattr(node, name)
            if isinstance(value, list):
                setattr(node, name, [part and self._lift(part) for part in value])
            elif isinstance(value, ast.expr):
                setattr(node, name, self._lift(value))

    def _lift(self, node: ast.expr, *, drained: bool = False) -> ast.expr:
        if not self._can_lift(node, drained):
            self._lift_inside(node)
            return node
        value = "__recorder.drain(VALUE)" if drained else "VALUE"
        form = f"__record(__recorder.operand({value}, {self._line}))"
        self.records += template(form, node, VALUE=self._to_workers(node))
        if walruses := sorted(syntax.binds(node)):
            form = f"__record(__recorder.variables({walruses!r}, {self._line}))"
            self.records += template(form, node)
            return expression("(__read(), __bind(__read()))[0]", node)
        return expression("__read()", node)

    def _lift_inside(self, node: ast.expr) -> None:
        if isinstance(node, ast.Call):
            if isinstance(node.func, ast.Attribute):
                node.func.value = self._lift(node.func.value)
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
            self._lift_fields(node, [name for name, _ in ast.iter_fields(node)])

    def _can_lift(self, node: ast.expr, drained: bool) -> bool:
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        if isinstance(node, (ast.Starred, ast.Slice, ast.FormattedValue, ast.Lambda)):
            return False
        if type(node).__name__ == "Interpolation" or self._ownership.needs(node):
            return False
        if isinstance(node, ast.GeneratorExp) and not drained:
            return False
        members = node.elts if isinstance(node, (ast.Tuple, ast.List)) else ()
        if any(isinstance(part, (ast.Slice, ast.Lambda)) for part in members):
            return False
        symbols = self._ownership.symbols
        computes = any(isinstance(n, (ast.Call, ast.NamedExpr, ast.BinOp)) for n in ast.walk(node))
        return computes or bool(symbols.used_by(node) & symbols.local)
