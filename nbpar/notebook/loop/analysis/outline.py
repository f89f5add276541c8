"""What a loop's text says, whatever the notebook holds. A cell that is run again reuses it."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Callable, Hashable, Iterable

from nbpar.notebook import name_usage
from nbpar.notebook.source import Source

from . import syntax

REMEMBERED = 16
_recent: dict[Hashable, Outline] = {}


class Outline:
    def __init__(self, loop: ast.For) -> None:
        self.loop = loop
        #: The nodes that run with the body, without the insides of its functions and classes.
        self.nodes = [node for statement in loop.body for node in syntax.own_nodes(statement)]
        self.calls = [n for s in loop.body for n in ast.walk(s) if isinstance(n, ast.Call)]
        self.bound = syntax.binds(loop.target, *loop.body)
        self.reads = {name for statement in loop.body for name in syntax.reads(statement)}
        self.writes = [write for statement in loop.body for write in syntax.writes(statement)]
        self.breaks = bool(syntax.breaks(loop.body))
        #: The globals that each function made in the body reads when it is called.
        self.functions: dict[str, set[str]] = {}
        for node in self.nodes:
            value = node.value if isinstance(node, ast.Assign) else node
            if isinstance(node, ast.stmt) and isinstance(value, syntax.DEFERRED):
                for name in syntax.binds(node):
                    self.functions.setdefault(name, set()).update(syntax.reads(value))
        self._early: tuple[dict[str, set[str]], dict[str, bool]] | None = None

    def read_before_set(self, through: Callable[[Iterable[str]], set[str]]) -> dict[str, bool]:
        """The names that an iteration may read before it sets them, and whether it surely does."""
        links = {name: through([name]) for name in self.reads}
        if self._early is None or self._early[0] != links:
            start = ast.Assign([self.loop.target], ast.Constant(None))
            reads = name_usage.analyse([start, *self.loop.body], through=through).reads
            self._early = links, {name: reads[name] for name in reads.keys() & self.bound}
        return self._early[1]

    def lines_setting(self, name: str) -> list[int]:
        nodes = [*syntax.own_nodes(self.loop.target), *self.nodes]
        return [
            n.lineno for n in nodes if hasattr(n, "lineno") and name in name_usage.names_bound(n)
        ]


def of(source: Source, loop: ast.For, *, rewritten: bool) -> Outline:
    # One text can give several loops, since `shapes` rewrites it to suit the notebook.
    key = (
        source.filename,
        "".join(linecache.getlines(source.filename)),
        rewritten and ast.dump(loop),
    )
    found = _recent.pop(key) if key in _recent else Outline(loop)
    _recent[key] = found
    if len(_recent) > REMEMBERED:
        del _recent[next(iter(_recent))]
    return found
