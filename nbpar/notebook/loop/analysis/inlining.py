"""This module replaces the call of a function that computes and draws by the function's lines.

The call as a whole would have to run in the kernel, where the figure is. Its lines can be split like
any others. The function's variables get new names, and so do the globals of a module's function.
"""

import ast
import builtins
import inspect
from collections.abc import Collection
from typing import Any

from nbpar.notebook.loop.messages import MODULE_PREFIX, OWN_PREFIX
from . import inlinable, syntax
from .syntax import Block

_LITERALS = int, float, bool, str, type(None)


class Inliner(ast.NodeTransformer):
    """This rewrites ``f(...)``, ``y = f(...)`` and ``a.append(f(...))``, for each of the ``called``.

    Those are given as they are written. ``bound`` has the names that the loop sets.
    """

    def __init__(self, called: Collection[str], namespace: dict[str, Any], bound: set[str]) -> None:
        self._called, self._namespace, self._bound = {*called}, namespace, bound
        self._open: set[str] = set()
        #: How many compound statements are around the present one, with the loop itself.
        self._depth = 0
        #: The new lines set these names, and expect these values in the notebook.
        self.added, self.lookups = set[str](), dict[str, Any]()

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append"), [ast.Call() as call], [])):
                pass
            case ast.Expr(ast.Call() as call) | ast.Assign(_, ast.Call() as call):
                pass
            case _ if isinstance(node, (*syntax.DEFINITIONS, ast.expr)):
                return node
            case _:
                self._depth += 1
                self.generic_visit(node)
                self._depth -= 1
                return node
        text = ast.unparse(call.func)
        if text not in self._called - self._open or syntax.reads(call.func) & self._bound:
            return node
        self._open.add(text)  # A function may call others that draw, and even itself.
        lines = [self.visit(line) for line in self._lines_for(node, call)]
        self._open.remove(text)
        return [part for each in lines for part in (each if type(each) is list else [each])] or node

    def _lines_for(self, statement: Any, call: ast.Call) -> Block:
        if not (found := inlinable.find(call.func, self._namespace)):
            return []
        if found.from_module is not None and self._depth > 1:
            return []  # The kernel can take over its variables only between the body's statements.
        prefix = f"{OWN_PREFIX if found.from_module is None else MODULE_PREFIX}{len(self.added)}_"
        if (arguments := self._arguments(found, call, prefix)) is None:
            return []
        body = found.body
        renamed = {name: prefix + name for name in {*arguments, *syntax.binds(*body)}}
        self.added.update(renamed.values())
        for name, value in (found.from_module or {}).items():
            is_builtin = value is vars(builtins).get(name, builtins)
            if not is_builtin or name in self._namespace or name in self._bound:
                renamed[name], self.lookups[prefix + name] = prefix + name, value
        for part in syntax.walk(*body):
            ast.copy_location(part, call)
            if isinstance(part, ast.Name):
                part.id = renamed.get(part.id, part.id)
            elif isinstance(part, ast.alias):
                part.asname = renamed[part.asname or part.name]
            elif isinstance(part, ast.ExceptHandler) and part.name:
                part.name = renamed[part.name]
        lines: Block = []
        for name, value in arguments.items():
            lines += syntax.template(f"{renamed[name]} = VALUE", call, VALUE=value)
        last = body[-1]
        lines += body[: -1 if isinstance(last, ast.Return) else None]
        result = last.value if isinstance(last, ast.Return) else None
        name, value = f"{prefix}return_", result or syntax.expression("None", call)
        self.added.add(name)
        lines += syntax.template(f"{name} = VALUE", call, VALUE=value)
        return [*lines, syntax.with_name_for([call], name, statement)]

    def _arguments(
        self, found: inlinable.Inlinable, call: ast.Call, prefix: str
    ) -> dict[str, ast.expr] | None:
        """Return each parameter's expression, in the order in which the call evaluates them."""

        def held(name: str, value: Any) -> ast.expr:
            if type(value) in _LITERALS:
                return ast.copy_location(ast.Constant(value), call)
            self.lookups[new := f"{prefix}{name}_"] = value
            return syntax.expression(new, call)

        if any(isinstance(a, ast.Starred) for a in call.args) or not all(
            k.arg for k in call.keywords
        ):
            return None
        signature = inspect.signature(found.function, follow_wrapped=False)
        keywords, parameters = {str(k.arg): k.value for k in call.keywords}, signature.parameters
        try:
            signature.bind(*found.bound, *call.args, **keywords)
        except TypeError:
            return None
        positional = [*(held("cls", kind) for kind in found.bound), *call.args]
        given = dict(zip(parameters, positional, strict=False)) | keywords
        for name, parameter in parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                others = [key for key in keywords if key not in parameters]
                keys: list[Any] = [syntax.expression(repr(key), call) for key in others]
                rest = ast.Dict(keys, [given.pop(key) for key in others])
                given[name] = ast.copy_location(rest, call)
            elif name not in given:
                given[name] = held(name, parameter.default)
        return given
