"""A plan joins the analysis of a loop's names to the programs that follow from it."""

import ast
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.carried_state import NameAnalysis
from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.source import Source
from nbpar.transfer import gc_pause
from .programs import programs_for


class Plan:
    """This is how one run of a loop is split. The user is not told of the ``hidden`` names."""

    @gc_pause.paused
    def __init__(
        self,
        source: Source,
        outline: Outline,
        namespace: dict[str, Any],
        private: frozenset[str] = frozenset(),
        hidden: frozenset[str] = frozenset(),
    ) -> None:
        analysis = NameAnalysis(outline, namespace, private)
        programs = programs_for(source, outline, analysis.symbols())
        if programs.split.serial_calls and analysis.maybe_carried:
            # A `loss` that is set in an inner loop and read after it is seldom carried.
            other = NameAnalysis(outline, namespace, private, optimistic=True, like=analysis)
            optimistic = programs_for(source, outline, other.symbols())
            if len(optimistic.split.serial_calls) < len(programs.split.serial_calls):
                analysis, programs = other, optimistic
        self.source, self.outline, self.loop = source, outline, outline.loop
        self.namespace, self.hidden = namespace, hidden
        self.analysis, self.programs, self.split = analysis, programs, programs.split

    def carried_in(self, *nodes: ast.stmt) -> set[str]:
        """Return the carried names that the statements use."""
        names = self.analysis.expand(syntax.reads(*nodes) | syntax.binds(*nodes))
        return names & self.analysis.carried.keys() - self.hidden

    def carried_on(self, line: int) -> str:
        """Return what a message should call the state that a line updates."""
        names = self.carried_in(*(node for node in self.split.in_kernel if node.lineno == line))
        return f"`{min(names)}`" if names else "the notebook"

    def line_of(self, name: str) -> int:
        """Return the first line of the body through which the name can be reached."""
        nodes = [node for node in syntax.walk(*self.loop.body) if isinstance(node, ast.Name)]
        lines = [node.lineno for node in nodes if name in self.analysis.expand([node.id])]
        return min(lines, default=self.loop.lineno)

    def start_of(self, line: int) -> int:
        """Return the first line of the kernel statement that includes this line."""
        nodes = self.split.in_kernel
        return next((n.lineno for n in nodes if n.lineno <= line <= (n.end_lineno or 0)), line)
