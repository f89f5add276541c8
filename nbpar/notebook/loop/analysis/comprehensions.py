"""This module runs a comprehension as it is, or rewrites it as a loop."""

import ast
import types
from typing import Any, cast

from nbpar.notebook.loop.messages import OWN_PREFIX
from nbpar.notebook.source import Source
from . import syntax
from .carried_state import NameAnalysis
from .outline import Outline

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

#: The loop fills the first of these. The second is the function of a `map`, if it has no name.
RESULT, FUNCTION, _ITEMS = f"_{OWN_PREFIX}result", f"{OWN_PREFIX}function", f"{OWN_PREFIX}items"


def as_loop(node: Comprehension, namespace: dict[str, Any]) -> tuple[ast.For, Any, set[str]]:
    """Return an equivalent loop, the empty container that it fills as `RESULT`, and its targets."""
    node = syntax.copied(node)
    iterable, node.generators[0].iter = node.generators[0].iter, ast.Constant(None)
    if isinstance(node, ast.DictComp):
        empty: Any = {}
        body = syntax.template(f"{RESULT}.update({{K: V}})", node.value, K=node.key, V=node.value)
    else:
        empty, method = (set(), "add") if isinstance(node, ast.SetComp) else ([], "append")
        body = syntax.template(f"{RESULT}.{method}(VALUE)", node.elt, VALUE=node.elt)
    for clause in reversed(node.generators):
        for test in reversed(clause.ifs):
            body = syntax.template("if TEST:\n BODY", test, TEST=test, BODY=body)
        holes = {"TARGET": clause.target, "ITEMS": clause.iter}
        body = syntax.template("for TARGET in ITEMS:\n BODY", node, BODY=body, **holes)
    loop = cast(ast.For, body[0])
    targets = syntax.binds(*(part.target for part in node.generators))
    # The targets are globals while the loop runs, so rename those that a function would then see.
    lambdas = (part for part in ast.walk(loop) if isinstance(part, ast.Lambda))
    seen = NameAnalysis(Outline(loop), namespace).expand(syntax.reads(loop) - targets)
    seen |= syntax.reads(iterable, *lambdas)
    renamed = {name: _unused(f"__nbpar_{name}", namespace) for name in targets & seen}
    for part in ast.walk(loop):
        if isinstance(part, ast.Name):
            part.id = renamed.get(part.id, part.id)
        elif isinstance(part, ast.arg):
            part.arg = renamed.get(part.arg, part.arg)
    loop.iter = iterable
    return loop, empty, {renamed.get(name, name) for name in targets}


def _unused(name: str, namespace: dict[str, Any]) -> str:
    return _unused(f"{name}_", namespace) if name in namespace else name


def compiled(source: Source, node: Comprehension) -> types.CodeType:
    """Compile a comprehension so that `evaluate` can be given the value of its iterable."""
    node = syntax.copied(node)
    node.generators[0].iter = syntax.expression(_ITEMS, node)
    if FUNCTION not in syntax.reads(node):
        return source.compile(node)
    # It came from `map`, so it has no `:=` that needs the notebook's own scope.
    return source.compile(syntax.expression(f"lambda {_ITEMS}, {FUNCTION}: X", node, X=node))


def evaluate(code: types.CodeType, namespace: dict[str, Any], items: Any, *function: Any) -> Any:
    value = eval(code, namespace, {_ITEMS: items})
    return value(items, *function) if function else value
