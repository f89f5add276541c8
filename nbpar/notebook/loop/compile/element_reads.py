"""This module finds reads of an element that no earlier iteration is likely to have written.

That is ``a[i]`` in ``a[i] = f(a[i])``, any column of a frame that gains columns, and the test in
``if key in done: continue``. A worker can make those reads from its own copy, and the kernel
confirms each one: see `tracking.early_reads`.
"""

import ast
from typing import NamedTuple

from nbpar.notebook.loop.analysis import membership, syntax
from nbpar.notebook.loop.analysis.symbols import SymbolTable

_INDEXERS = syntax.words("loc iloc at iat")


class _Element(NamedTuple):
    name: str
    indexer: str
    key: ast.expr

    @property
    def first_index(self) -> str:
        key = self.key
        return ast.dump(key.elts[0] if isinstance(key, ast.Tuple) and key.elts else key)


def _element(node: ast.AST) -> _Element | None:
    match node:
        case ast.Subscript(ast.Name(name), key):
            return _Element(name, "", key)
        case ast.Subscript(ast.Attribute(ast.Name(name), indexer), key) if indexer in _INDEXERS:
            return _Element(name, indexer, key)
    return None


def _written(statement: ast.stmt, write: syntax.Write) -> _Element | None:
    """Return the ``a[i]`` of ``a[i] = ...`` or ``a[i].x = ...``."""
    around = [n for n in ast.walk(statement) if getattr(n, "value", None) is write.node]
    found = map(_element, (*ast.walk(write.node), *around))
    return next((element for element in found if element and element.name == write.name), None)


class ElementReads:
    """This knows the reads that a worker can make early. ``at`` is an index into the body."""

    def __init__(self, loop: ast.For, symbols: SymbolTable) -> None:
        self._symbols, self._body = symbols, loop.body
        #: This gives, for each name, the first statement that writes to it and the first index
        #: that all its writes have. A frame that is written by the column has no such index.
        self._names: dict[str, tuple[int, str | None]] = {}
        every = [(at, write) for at, s in enumerate(loop.body) for write in syntax.writes(s)]
        for name, columns in symbols.unaliased.items():
            writes = [(at, _written(loop.body[at], w)) for at, w in every if w.name == name]
            elements = [e for _, e in writes if e and syntax.reads(e.key) & symbols.bound]
            if not writes or len(elements) < len(writes) or name in symbols.kernel_only:
                continue
            if columns is not None and not any(element.indexer for element in elements):
                self._names[name] = writes[0][0], None
            elif len({element.first_index for element in elements}) == 1:
                self._names[name] = writes[0][0], elements[0].first_index

    def _reads(self, node: ast.AST, name: str, at: int) -> list[ast.Subscript | ast.Attribute]:
        first, index = self._names[name]
        if at > first or (at == first and not isinstance(self._body[first], ast.Assign)):
            return []
        found: list[ast.Subscript | ast.Attribute] = []
        for part in syntax.own_nodes(node):
            match part:
                case ast.Subscript(ctx=ast.Load()) if (e := _element(part)) and e.name == name:
                    if e.first_index == index if index else not e.indexer:
                        found.append(part)
                case ast.Attribute(ast.Name(whole), column, ast.Load()) if whole == name:
                    if not index and column in (self._symbols.unaliased[name] or ()):
                        found.append(part)
        return found

    def rewrite(self, node: ast.AST, at: int) -> set[str]:
        """Make the node's early reads go through the recorder, and return the names read."""
        names = set()
        for part in list(syntax.own_nodes(node)):
            if (name := membership.container_of(part)) in self._symbols.choices.asked:
                membership.send_to_recorder(part, name)
                names.add(name)
        for name in sorted(syntax.reads(node) & self._names.keys()):
            for part in self._reads(node, name, at):
                indexer = element.indexer if (element := _element(part)) else ""
                part.value = syntax.expression(f"__recorder.early({name!r}, {indexer!r})", part)
                names.add(name)
        return names

    def suffice(self, node: ast.AST, name: str, at: int) -> bool:
        """Return whether the node uses the name only in early reads that are worth making."""
        if name in self._symbols.choices.asked:
            tests = sum(membership.container_of(part) == name for part in ast.walk(node))
            return tests == sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node))
        if name not in self._names or name in self._symbols.expand(syntax.reads(node) - {name}):
            return False
        if name in syntax.reads(*(n for n in ast.walk(node) if isinstance(n, syntax.SCOPES))):
            return False
        if any(write.name == name for write in syntax.writes(node)):
            return False
        mentions = sum(isinstance(n, ast.Name) and n.id == name for n in ast.walk(node))
        # A cheap read is left to the kernel, where a repeated key does no harm.
        worth = isinstance(node, ast.Assign) or any(map(self._symbols.is_work, ast.walk(node)))
        return worth and mentions == len(self._reads(node, name, at))
