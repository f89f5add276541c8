"""This module replaces the call of a function that computes and draws by the function's lines.

The call as a whole would have to run in the kernel, where the figure is. Its lines can be split like
any others. The function's variables get new names, and so do the globals of a module's function.
"""

import ast
import builtins
import inspect
import itertools
from collections.abc import Collection
from typing import Any

from nbpar.notebook import name_usage
from nbpar.notebook.loop import inlined_calls
from nbpar.notebook.loop.messages import MODULE_PREFIX, OWN_PREFIX
from . import inlinable, syntax
from .syntax import Block

#: This is a parameter's name, or the names of those that a ``*`` argument fills.
_Target = str | tuple[str, ...]
#: The two underscores mark these as calls that take no time.
_UNSET, _SPREAD = f"_{OWN_PREFIX}unset", f"_{OWN_PREFIX}spread"
_LITERALS = int, float, bool, str, type(None)
_BY_KEYWORD = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY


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
        signature = inspect.signature(found.function, follow_wrapped=False)
        if (arguments := self._arguments(signature, found.bound, call, prefix)) is None:
            return []
        body, parameters = found.body, signature.parameters
        renamed = {name: prefix + name for name in {*parameters, *syntax.binds(*body)}}
        self.added.update(renamed.values())
        for name, value in (found.from_module or {}).items():
            is_builtin = value is vars(builtins).get(name, builtins)
            if not is_builtin or name in self._namespace or name in self._bound:
                renamed[name], self.lookups[prefix + name] = prefix + name, value
        body = self._starting_unset(body, {*parameters}, call)
        for part in syntax.walk(*body):
            ast.copy_location(part, call)
            if isinstance(part, ast.Name):
                part.id = renamed.get(part.id, part.id)
            elif isinstance(part, ast.alias):
                part.asname = renamed[part.asname or part.name]
            elif isinstance(part, ast.ExceptHandler) and part.name:
                part.name = renamed[part.name]
        lines: Block = []
        for target, value in arguments.items():
            form = f"{prefix}{target} = VALUE"
            if isinstance(target, tuple):
                self.lookups[_SPREAD] = inlined_calls.spread
                names = "".join(f"{prefix}{name}, " for name in target)
                form = f"{names}= {_SPREAD}(VALUE, {len(target)}, {found.function.__name__!r})"
            lines += syntax.template(form, call, VALUE=value)
        last = body[-1]
        lines += body[: -1 if isinstance(last, ast.Return) else None]
        result = last.value if isinstance(last, ast.Return) else None
        name, value = f"{prefix}return_", result or syntax.expression("None", call)
        self.added.add(name)
        lines += syntax.template(f"{name} = VALUE", call, VALUE=value)
        return [*lines, syntax.with_name_for([call], name, statement)]

    def _starting_unset(self, body: Block, parameters: set[str], call: ast.Call) -> Block:
        """Return the lines so that no variable can be read with its value from an earlier call."""
        names = name_usage.analyse(body).reads.keys() & syntax.binds(*body) - parameters
        if not names:
            return body
        self.lookups[_UNSET] = inlined_calls.unset
        resets = "".join(f"{name} = {_UNSET}\n" for name in sorted(names))
        checked = _ReadChecker(names).visit(ast.Module(body, []))
        return [*syntax.template(resets, call), *checked.body]

    def _arguments(
        self, signature: inspect.Signature, bound: tuple[type, ...], call: ast.Call, prefix: str
    ) -> dict[_Target, ast.expr] | None:
        """Return each parameter's expression, in the order in which the call evaluates them."""

        def held(name: str, value: Any) -> ast.expr:
            if type(value) in _LITERALS:
                return ast.copy_location(ast.Constant(value), call)
            self.lookups[new := f"{prefix}{name}_"] = value
            return syntax.expression(new, call)

        parameters = signature.parameters
        keywords = {k.arg: k.value for k in call.keywords if k.arg}
        values = [*(held("cls", kind) for kind in bound), *call.args]
        # A keyword with the name of a positional-only parameter, or of the `**` one, goes to `**`.
        named = {n for n in keywords if n in parameters and parameters[n].kind in _BY_KEYWORD}
        left = [parameter for name, parameter in parameters.items() if name not in named]
        counts = _parameters_taken(values, left)
        if counts is None or len(keywords) < len(call.keywords):
            return None
        try:
            signature.bind(*range(sum(counts)), **keywords)
        except TypeError:
            return None
        names, given = iter(parameters), dict[_Target, ast.expr]()
        for value, count in zip(values, counts, strict=True):
            if isinstance(value, ast.Starred):
                given[tuple(itertools.islice(names, count))] = value.value
            else:
                given[next(names)] = value
        given.update({name: value for name, value in keywords.items() if name in named})
        for name in (name for name in names if name not in named):
            if parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                others = {key: value for key, value in keywords.items() if key not in named}
                keys: list[Any] = [syntax.expression(repr(key), call) for key in others]
                given[name] = ast.copy_location(ast.Dict(keys, [*others.values()]), call)
            else:
                given[name] = held(name, parameters[name].default)
        return given


class _ReadChecker(ast.NodeTransformer):
    """This makes each read of one of the names fail if that has not been set."""

    def __init__(self, names: set[str]) -> None:
        self._names = names

    def _checked(self, node: ast.Name) -> ast.expr:
        form = f"{node.id} if {node.id} is not {_UNSET} else {_UNSET}({node.id!r})"
        return syntax.expression(form, node)

    def visit_Name(self, node: ast.Name) -> ast.expr:
        is_read = node.id in self._names and type(node.ctx) is ast.Load
        return self._checked(node) if is_read else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        self.generic_visit(node)
        if isinstance(node.target, ast.Name) and node.target.id in self._names:
            return [ast.Expr(self._checked(node.target)), node]
        return node


def _parameters_taken(values: list[ast.expr], left: list[inspect.Parameter]) -> list[int] | None:
    """Return how many parameters each positional argument fills, or None if a ``*`` hides that."""
    stars = [isinstance(value, ast.Starred) for value in values]
    open_ = [p for p in left if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    rest = len(open_) - len(values) + 1
    if any(stars) and (sum(stars) > 1 or rest < 1 or any(p.default is not p.empty for p in open_)):
        return None
    return [rest if is_star else 1 for is_star in stars]
