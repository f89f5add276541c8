"""This module replaces the call of a function that computes and draws by the function's lines.

The call as a whole would have to run in the kernel, where the figure is. Its lines can be split like
any others. Only a plain function of the notebook qualifies, whose one `return` is its last line.
"""

import ast
import inspect
import textwrap
from collections.abc import Collection
from typing import Any

from nbpar.notebook.loop.messages import OWN_PREFIX
from nbpar.notebook.loop.tracking.objects import is_simple
from nbpar.notebook.loop.tracking.values import notebook_code
from . import syntax
from .syntax import Block

#: A function with one of these means something else when its variables are the notebook's.
_OWN_SCOPE = (*syntax.DEFINITIONS, ast.Global, ast.Nonlocal, ast.Yield, ast.YieldFrom, ast.Match)
_LOOKS_AT_SCOPE = syntax.words("locals vars eval exec query")


def _definition_of(function: Any, namespace: dict[str, Any]) -> ast.FunctionDef | None:
    if not notebook_code(function, namespace) or not inspect.isfunction(function):
        return None
    try:
        (node,) = ast.parse(textwrap.dedent(inspect.getsource(function.__code__))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(node, ast.FunctionDef) or node.decorator_list or function.__closure__:
        return None
    parts = list(syntax.walk(*node.body))
    returns_early = any(
        isinstance(part, ast.Return) and part is not node.body[-1] for part in parts
    )
    has_scope = any(isinstance(p, _OWN_SCOPE) or syntax.callee(p) in _LOOKS_AT_SCOPE for p in parts)
    imports_package = any(
        isinstance(p, ast.alias) and "." in p.name and not p.asname for p in parts
    )
    return None if returns_early or has_scope or node.args.vararg or imports_package else node


class Inliner(ast.NodeTransformer):
    """This rewrites ``f(...)``, ``y = f(...)`` and ``a.append(f(...))``, for each of the ``names``."""

    def __init__(self, names: Collection[str], namespace: dict[str, Any]) -> None:
        self._names, self._namespace, self._open = {*names}, namespace, set[str]()
        #: The functions' variables have these names in the new lines.
        self.added: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(), "append"), [ast.Call() as call], [])):
                pass
            case ast.Expr(ast.Call() as call) | ast.Assign(_, ast.Call() as call):
                pass
            case _:
                is_final = isinstance(node, (*syntax.DEFINITIONS, ast.expr))
                return node if is_final else super().visit(node)
        name = getattr(call.func, "id", "")
        if name not in self._names - self._open:
            return node
        self._open.add(name)  # A function may call others that draw, and even itself.
        lines = [
            self.visit(line) for line in self._lines_for(node, call, self._namespace.get(name))
        ]
        self._open.remove(name)
        return [part for each in lines for part in (each if type(each) is list else [each])] or node

    def _lines_for(self, statement: Any, call: ast.Call, function: Any) -> Block:
        definition = _definition_of(function, self._namespace)
        if not definition or (arguments := _arguments(function, call)) is None:
            return []
        syntax.DeclarationRemover().generic_visit(definition)
        prefix = f"{OWN_PREFIX}{len(self.added)}_"
        renamed = {name: prefix + name for name in {*arguments, *syntax.binds(*definition.body)}}
        self.added.update(renamed.values())
        for part in syntax.walk(*definition.body):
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
        last = definition.body[-1]
        lines += definition.body[: -1 if isinstance(last, ast.Return) else None]
        result = last.value if isinstance(last, ast.Return) else None
        name, value = f"{prefix}return_", result or syntax.expression("None", call)
        self.added.add(name)
        lines += syntax.template(f"{name} = VALUE", call, VALUE=value)
        return [*lines, syntax.with_name_for([call], name, statement)]


def _arguments(function: Any, call: ast.Call) -> dict[str, ast.expr] | None:
    """Return each parameter's expression, in the order in which the call evaluates them."""
    if any(isinstance(a, ast.Starred) for a in call.args) or not all(k.arg for k in call.keywords):
        return None
    signature, keywords = inspect.signature(function), {str(k.arg): k.value for k in call.keywords}
    try:
        signature.bind(*call.args, **keywords)
    except TypeError:
        return None
    given = dict(zip(signature.parameters, call.args, strict=False)) | keywords
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            others = [key for key in keywords if key not in signature.parameters]
            keys: list[Any] = [syntax.expression(repr(key), call) for key in others]
            given[name] = ast.copy_location(
                ast.Dict(keys, [given.pop(key) for key in others]), call
            )
    for name in (name for name in signature.parameters if name not in given):
        default = signature.parameters[name].default
        try:
            if not is_simple((default,)) or ast.literal_eval(repr(default)) != default:
                return None
        except (ValueError, SyntaxError):
            return None
        given[name] = syntax.expression(repr(default), call)
    return given
