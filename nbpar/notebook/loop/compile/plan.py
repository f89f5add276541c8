"""One run's plan: the roles of the notebook's names, and the programs that follow from them."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.source import Source
from nbpar.transfer import gc_pause

from . import programs


class Plan:
    @gc_pause.paused
    def __init__(
        self,
        source: Source,
        outline: Outline,
        namespace: dict[str, Any],
        private: frozenset[str],
        hidden: frozenset[str],
    ) -> None:
        """``hidden`` are names that the user is not told of, such as a comprehension's own."""
        self.source, self.outline, self.loop, self.hidden = source, outline, outline.loop, hidden
        self.analysis = NameAnalysis(outline, namespace, private)
        self.programs = programs.of(source, outline, self.analysis.symbols())
        if (
            serial_calls := self.programs.split_result.serial_calls
        ) and self.analysis.maybe_carried:
            # `loss`, set in an inner loop and read after it, is seldom an earlier iteration's.
            analysis = NameAnalysis(
                outline, namespace, private, optimistic=True, like=self.analysis
            )
            optimistic = programs.of(source, outline, analysis.symbols())
            if len(optimistic.split_result.serial_calls) < len(serial_calls):
                self.analysis, self.programs = analysis, optimistic
        self.split = self.programs.split_result

    def carried_in(self, nodes: Iterable[ast.stmt]) -> set[str]:
        names = {name for node in nodes for name in syntax.reads(node) | syntax.binds(node)}
        return self.analysis.through(names) & self.analysis.carried.keys() - self.hidden

    def carried_on(self, line: int) -> str:
        """What to call the state that a line updates."""
        names = self.carried_in(node for node in self.split.kept if node.lineno == line)
        return f"`{min(names)}`" if names else "the notebook"

    def line_of(self, name: str) -> int:
        """The first line of the body through which ``name`` can be reached."""
        nodes = [n for s in self.loop.body for n in ast.walk(s) if isinstance(n, ast.Name)]
        lines = [n.lineno for n in nodes if name in self.analysis.through([n.id])]
        return min(lines, default=self.loop.lineno)

    def start_of(self, line: int) -> int:
        """The first line of the notebook's statement that includes this one."""
        kept = self.split.kept
        return next((n.lineno for n in kept if n.lineno <= line <= (n.end_lineno or 0)), line)

    def binding_lines(self, name: str) -> list[int]:
        """The lines that set a name, or visibly change its value."""
        changes = [write.node.lineno for write in self.outline.writes if write.name == name]
        return self.outline.lines_setting(name) + changes
