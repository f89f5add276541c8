"""An outline is what a loop's text says by itself. A cell that is run again reuses it."""

import ast
from collections.abc import Callable, Hashable, Iterable

from nbpar.notebook import name_usage
from nbpar.notebook.source import Source
from . import syntax

CACHED_LOOPS = 16


class Outline:
    """This is the names that a loop's body reads, sets and changes, whatever the notebook holds."""

    def __init__(self, loop: ast.For) -> None:
        self.loop = loop
        self.nodes, self.calls = list(syntax.own_nodes(*loop.body)), syntax.calls(*loop.body)
        self.bound = syntax.binds(loop.target, *loop.body)
        self.reads, self.writes = syntax.reads(*loop.body), syntax.writes(*loop.body)
        self.breaks = syntax.can_break(*loop.body)
        #: This gives the globals that each function defined in the body reads when it is called.
        self.functions: dict[str, set[str]] = {}
        for node in self.nodes:
            value = node.value if isinstance(node, ast.Assign) else node
            if isinstance(node, ast.stmt) and isinstance(value, syntax.DEFINITIONS):
                for name in syntax.binds(node):
                    self.functions.setdefault(name, set()).update(syntax.reads(value))
        self._cached: tuple[dict[str, set[str]], dict[str, bool]] | None = None

    def read_before_set(self, expand: Callable[[Iterable[str]], set[str]]) -> dict[str, bool]:
        """Map each name that an iteration may read before setting it to whether it surely does."""
        links = {name: expand([name]) for name in self.reads}
        if self._cached is None or self._cached[0] != links:
            start = ast.Assign([self.loop.target], ast.Constant(None))
            reads = name_usage.analyse([start, *self.loop.body], expand=expand).reads
            self._cached = links, {name: reads[name] for name in reads.keys() & self.bound}
        return self._cached[1]

    def lines_setting(self, name: str) -> list[int]:
        nodes = [*syntax.own_nodes(self.loop.target), *self.nodes]
        setting = (node for node in nodes if name in name_usage.names_bound(node))
        return [node.lineno for node in setting if hasattr(node, "lineno")]


_recent: dict[Hashable, Outline] = {}


def outline_of(source: Source, loop: ast.For, *, rewritten: bool) -> Outline:
    """Return the loop's outline, from the cache if the same cell was run recently."""
    # One text can give several loops, because it is rewritten to suit the notebook.
    key = source.filename, source.code, loop.lineno, loop.col_offset, rewritten and ast.dump(loop)
    found = _recent[key] = _recent.pop(key) if key in _recent else Outline(loop)
    if len(_recent) > CACHED_LOOPS:
        del _recent[next(iter(_recent))]
    return found
