"""This module finds tests such as ``if key in done: continue``, which workers can make early.

A worker takes a key to be in the container if it was there before the loop, or if an earlier
iteration asked for it. The kernel confirms each answer before the iteration takes effect.
"""

import ast

from . import syntax
from .carried_state import NameAnalysis


def container_of(node: ast.AST) -> str:
    """Return the ``done`` of ``key in done`` or ``key not in done``, or else an empty string."""
    match node:
        case ast.Compare(
            _,
            [ast.In() | ast.NotIn()],
            [ast.Name(name) | ast.Call(ast.Attribute(ast.Name(name), "keys"), [], [])],
        ):
            return name
    return ""


def send_to_recorder(test: ast.AST, name: str) -> None:
    assert isinstance(test, ast.Compare)
    test.comparators = [syntax.expression(f"__recorder.early({name!r}, '')", test)]


def can_ask_early(analysis: NameAnalysis, name: str) -> bool:
    """Return whether the body tests one key, and after that changes only that key's entry."""
    outline = analysis.outline
    tests = [n for n in syntax.walk(*outline.loop.body) if container_of(n) == name]
    if len(tests) != 1 or name in outline.bound or name in analysis.expand(outline.reads - {name}):
        return False
    if not isinstance(analysis.namespace.get(name), (dict, set, list)):
        return False
    others = (other for other in analysis.used - {name} if not analysis.is_temporary(other))
    if any(obj is analysis.namespace[name] for obj in analysis.objects_of(others)):
        return False
    (test,) = tests
    assert isinstance(test, ast.Compare)
    after = _statements_after(test, outline.loop)
    stores = {id(whole) for whole, key in _stores(after) if ast.dump(key) == ast.dump(test.left)}
    is_stable = not syntax.reads(test.left) & syntax.binds(*after)
    return is_stable and all(id(write.node) in stores for write in analysis.writes.get(name, ()))


def _statements_after(test: ast.expr, loop: ast.For) -> syntax.Block:
    """Return the `if` that has this as its test, and the rest of the block that it is in."""
    for node in syntax.own_nodes(loop):
        block = getattr(node, "body", None)
        for at, statement in enumerate(block if isinstance(block, list) else ()):
            if isinstance(statement, ast.If) and statement.test is test:
                return list(block or ())[at:]
    return []


def _stores(block: syntax.Block) -> list[tuple[ast.expr, ast.expr]]:
    """Return the container and the key of each ``a[key] = ...`` and ``a.add(key)``."""
    found = []
    for node in syntax.walk(*block):
        match node:
            case ast.Subscript(whole, key, ast.Store()):
                found.append((whole, key))
            case ast.Call(ast.Attribute(whole, "add" | "append"), [key]):
                found.append((whole, key))
    return found
