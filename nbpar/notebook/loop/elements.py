"""Finds reads of an element that only the same iteration writes, as in ``a[i] = f(a[i])``.

A worker can make those from its own copy. The notebook confirms each one: see `peeks`.
"""

from __future__ import annotations

import ast
import types

from . import syntax
from .roles import Roles

_INDEXERS = syntax.words("loc iloc at iat")


class Elements:
    def __init__(self, roles: Roles) -> None:
        self.roles, self.body = roles, roles.loop.body
        self.names = self._find()

    @staticmethod
    def of(node: ast.AST) -> tuple[str, str, ast.expr] | None:
        if not isinstance(node, ast.Subscript):
            return None
        base, indexer = node.value, ""
        if isinstance(base, ast.Attribute) and base.attr in _INDEXERS:
            indexer, base = base.attr, base.value
        return (base.id, indexer, node.slice) if isinstance(base, ast.Name) else None

    def _find(self) -> dict[str, tuple[str, int]]:
        """For each such name: its first index, and the first statement that writes to it."""
        found = {}
        for name in self.roles.unaliased - self.roles.bound:
            if isinstance(self.roles.namespace[name], types.ModuleType):
                continue
            written = [
                (at, self._written_element(statement, write))
                for at, statement in enumerate(self.body)
                for write in syntax.writes(statement)
                if write.name == name
            ]
            keys = {key and _first_index(key) for _, key in written}
            if len(keys) == 1 and (key := written[0][1]) and syntax.reads(key) & self.roles.bound:
                found[name] = _first_index(key), written[0][0]
        return found

    def _written_element(self, statement: ast.stmt, write: syntax.Write) -> ast.expr | None:
        """The ``i`` of ``a[i] = ...`` or ``a[i].x = ...``."""
        around = [n for n in ast.walk(statement) if getattr(n, "value", None) is write.node]
        for node in (*ast.walk(write.node), *around):
            if (element := self.of(node)) and element[0] == write.name:
                return element[2]
        return None

    def reads(self, node: ast.AST, name: str, at: int) -> list[ast.Subscript]:
        key, first = self.names[name]
        if at > first or (at == first and not isinstance(self.body[first], ast.Assign)):
            return []
        return [
            part
            for part in syntax.own_nodes(node)
            if isinstance(part, ast.Subscript)
            and isinstance(part.ctx, ast.Load)
            and (self.of(part) or ("",))[0] == name
            and _first_index(part.slice) == key
        ]

    def suffice(self, node: ast.AST, name: str, at: int) -> bool:
        """Cheap reads are left to the notebook, where a repeated key does no harm."""
        mentions = sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node))
        if name in self.roles.through(syntax.reads(node) - {name}):
            return False
        if any(isinstance(n, syntax.SCOPES) for n in ast.walk(node)):
            return False
        if any(write.name == name for write in syntax.writes(node)):
            return False
        worth = isinstance(node, ast.Assign) or any(map(self.roles.is_work, ast.walk(node)))
        return worth and mentions == len(self.reads(node, name, at))


def _first_index(key: ast.expr) -> str:
    return ast.dump(key.elts[0] if isinstance(key, ast.Tuple) and key.elts else key)
