"""Finds reads of an element that no earlier iteration is likely to have written.

That is ``a[i]`` in ``a[i] = f(a[i])``, and any column of a frame that gains columns. A worker can
make those reads from its own copy. The notebook confirms each one: see `peeks`.
"""

from __future__ import annotations

import ast
from typing import NamedTuple

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable

_INDEXERS = syntax.words("loc iloc at iat")


class _Element(NamedTuple):
    name: str
    indexer: str
    key: ast.expr


def _element(node: ast.AST) -> _Element | None:
    match node:
        case ast.Subscript(ast.Name(name), key):
            return _Element(name, "", key)
        case ast.Subscript(ast.Attribute(ast.Name(name), indexer), key) if indexer in _INDEXERS:
            return _Element(name, indexer, key)
    return None


def _first_index(key: ast.expr) -> str:
    return ast.dump(key.elts[0] if isinstance(key, ast.Tuple) and key.elts else key)


def _written(statement: ast.stmt, write: syntax.Write) -> _Element | None:
    """The ``a[i]`` of ``a[i] = ...`` or ``a[i].x = ...``."""
    around = [n for n in ast.walk(statement) if getattr(n, "value", None) is write.node]
    found = map(_element, (*ast.walk(write.node), *around))
    return next((element for element in found if element and element.name == write.name), None)


class ElementReads:
    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._symbols, self._body = symbols, loop.body
        #: For each name, the first statement that writes to it, and the first index of its writes.
        #: Frames that are written by the column have none.
        self._names: dict[str, tuple[int, str | None]] = {}
        for name, columns in symbols.unaliased.items():
            writes = [
                (at, _written(statement, write))
                for at, statement in enumerate(loop.body)
                for write in syntax.writes(statement)
                if write.name == name
            ]
            elements = [e for _, e in writes if e and syntax.reads(e.key) & symbols.bound]
            if not writes or len(elements) < len(writes):
                continue
            if columns is not None and not any(element.indexer for element in elements):
                self._names[name] = writes[0][0], None
            elif len({_first_index(element.key) for element in elements}) == 1:
                self._names[name] = writes[0][0], _first_index(elements[0].key)

    def _reads(self, node: ast.AST, name: str, at: int) -> list[ast.Subscript | ast.Attribute]:
        first, index = self._names[name]
        if at > first or (at == first and not isinstance(self._body[first], ast.Assign)):
            return []
        found: list[ast.Subscript | ast.Attribute] = []
        for part in syntax.own_nodes(node):
            match part:
                case ast.Subscript(ctx=ast.Load()) if (
                    read := _element(part)
                ) and read.name == name:
                    if _first_index(read.key) == index if index else not read.indexer:
                        found.append(part)
                case ast.Attribute(ast.Name(whole), column, ast.Load()) if whole == name:
                    if not index and column in (self._symbols.unaliased[name] or ()):
                        found.append(part)
        return found

    def divert(self, node: ast.AST, at: int) -> set[str]:
        """Has the node make its reads through ``__io.peek``. Returns the names that it reads so."""
        names = set()
        for name in sorted(syntax.reads(node) & self._names.keys()):
            for part in self._reads(node, name, at):
                indexer = element.indexer if (element := _element(part)) else ""
                part.value = syntax.expression(f"__io.peek({name!r}, {indexer!r})", part)
                names.add(name)
        return names

    def suffice(self, node: ast.AST, name: str, at: int) -> bool:
        """Cheap reads are left to the notebook, where a repeated key does no harm."""
        if name not in self._names or name in self._symbols.through(syntax.reads(node) - {name}):
            return False
        if any(isinstance(n, syntax.SCOPES) for n in ast.walk(node)):
            return False
        if any(write.name == name for write in syntax.writes(node)):
            return False
        mentions = sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node))
        worth = isinstance(node, ast.Assign) or any(map(self._symbols.is_work, ast.walk(node)))
        return worth and mentions == len(self._reads(node, name, at))
