"""This module moves a store to after the statements that read the stored value back.

In ``d[k] = f(k)`` followed by ``g(d[k])``, the call of `g` would have to wait for the kernel's `d`.
So the value gets a name of its own, and the store comes last. It is in a `finally`, so that it is
also made if the iteration ends early. ``a.append(...)`` followed by ``a[-1]`` is treated alike.
"""

import ast
from collections import OrderedDict, defaultdict
from typing import Any, NamedTuple

from nbpar.notebook.loop.messages import OWN_PREFIX
from . import syntax
from .carried_state import NameAnalysis
from .outline import Outline
from .symbols import could_be_slow
from .syntax import Block


class _Store(NamedTuple):
    """This is the ``node`` that stores into a container, and the text that reads the value back."""

    node: ast.Subscript | ast.Call
    name: str
    text: str


def _stores_in(statement: ast.stmt) -> list[_Store]:
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"), [_], []) as call):
            return [_Store(call, name, f"{name}[-1]")]
        case ast.Assign([target]):
            parts = target.elts if isinstance(target, ast.Tuple) else [target]
            found = (p for p in parts if isinstance(p, ast.Subscript) and not syntax.calls(p))
            return [
                _Store(part, part.value.id, ast.unparse(part))
                for part in found
                if isinstance(part.value, ast.Name) and not isinstance(part.slice, ast.Slice)
            ]
    return []


class LateStores:
    """This has the rewritten loop in ``loop``, and the names that it has added in ``added``."""

    def __init__(self, loop: ast.For, namespace: dict[str, Any]) -> None:
        self.loop, self.added = loop, set[str]()
        self._original, self._namespace = loop, namespace
        if self._move_one(loop.body, is_trial=True):
            self.loop = syntax.copied(loop)
            while self._move_one(self.loop.body, is_trial=False):
                pass

    def _move_one(self, block: Block, *, is_trial: bool) -> bool:
        for at, statement in enumerate(block):
            for store in _stores_in(statement):
                if end := self._end_of_uses(store, block, at):
                    if not is_trial:
                        self._move(store, block, at, end)
                    return True
            if isinstance(statement, (ast.If, ast.For, ast.With, ast.Try)):
                inner = statement.body, getattr(statement, "orelse", [])
                if any(self._move_one(part, is_trial=is_trial) for part in inner):
                    return True
        return False

    def _end_of_uses(self, store: _Store, block: Block, at: int) -> int:
        """Return where the statements that read the value back end, or 0 to leave the store."""
        if type(self._namespace.get(store.name)) not in (dict, list, defaultdict, OrderedDict):
            return 0
        end, is_worth = 0, False
        for position, statement in enumerate(block[at + 1 :], at + 1):
            uses = _uses(store, statement)
            mentions = [n for n in ast.walk(statement) if getattr(n, "id", "") == store.name]
            if len(uses) < len(mentions) or syntax.binds(statement) & syntax.reads(store.node):
                break
            if uses:
                end = position + 1
                calls = (c for c in syntax.calls(statement) if could_be_slow(c, ()))
                is_worth |= any(_uses(store, call) for call in calls)
        rebinds_key = syntax.binds(block[at]) & syntax.reads(store.node)
        return end if is_worth and not rebinds_key and self._has_one_name(store.name) else 0

    def _has_one_name(self, name: str) -> bool:
        analysis = NameAnalysis(Outline(self._original), self._namespace)
        others = analysis.expand(analysis.outline.reads - {name})
        held = analysis.objects_of(n for n in others if not analysis.is_temporary(n))
        is_apart = name not in others and not any(obj is self._namespace[name] for obj in held)
        return is_apart and name not in analysis.bound

    def _move(self, store: _Store, block: Block, at: int, end: int) -> None:
        self.added.add(name := f"{OWN_PREFIX}late{len(self.added)}_{store.name}")
        first, uses = block[at], block[at + 1 : end]
        places = [node for statement in uses for node in _uses(store, statement)]
        if isinstance(call := store.node, ast.Call):
            (first,) = syntax.template(f"{name} = VALUE", first, VALUE=call.args[0])
            last = syntax.template(f"{store.name}.append({name})", block[end - 1])
        else:
            places.append(store.node)
            last = syntax.template(f"{store.text} = {name}", block[end - 1])
        first, *uses = (syntax.with_name_for(places, name, part) for part in (first, *uses))
        moved = syntax.template("try:\n USES\nfinally:\n STORE", uses[0], USES=uses, STORE=last)
        block[at:end] = [first, *moved]


def _uses(store: _Store, node: ast.AST) -> list[ast.AST]:
    """Return the places that use the element, where no name of the key has another meaning."""
    if isinstance(node, syntax.SCOPES):
        return []
    is_element = isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Del)
    if is_element and ast.unparse(node) == store.text:
        return [node]
    return [use for child in ast.iter_child_nodes(node) for use in _uses(store, child)]
