"""This module is the entry point of `--loop`. It finds the loop, and runs the cell around it."""

import argparse
import ast
from dataclasses import dataclass
from typing import Any

from IPython.core.error import UsageError

from nbpar.notebook import flags
from nbpar.notebook.loop.analysis import normalize, syntax
from nbpar.notebook.loop.analysis.outline import outline_of
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.compile.programs import DeclarationRemover
from nbpar.notebook.loop.errors import CannotSplit
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.source import Source
from nbpar.runtime.common.options import Options
from nbpar.runtime.run.lease import Lease
from . import refusals, serial, summary
from .loop_runner import LoopRunner
from .undo import Undo

#: While the cell runs, a call of this name takes the place of its comprehension.
_HOOK = "__nbpar_comprehension"


def private_names(arguments: argparse.Namespace) -> frozenset[str]:
    """Check the flags that go with --loop, and return the names given to --private."""
    if not arguments.loop:
        raise UsageError("--private goes with --loop. Without it, every variable is private.")
    if arguments.out:
        raise UsageError("--loop leaves its variables in the notebook, so it takes no --out.")
    if arguments.ddp or arguments.keep:
        raise UsageError("--ddp and --keep are for a cell that every rank runs, so not for --loop.")
    return frozenset(flags.names("--private", arguments.private))


@dataclass
class LoopCell:
    """This is a cell with one top-level loop or comprehension, which is to be split."""

    namespace: dict[str, Any]
    source: Source
    options: Options
    lease: Lease
    private: frozenset[str]

    def run(self) -> Any:
        """Run the cell, and return the value of its last expression."""
        body = self.source.tree.body
        loops = [node for node in body if isinstance(node, ast.For)]
        found: list[ast.For | normalize.Comprehension] = [*loops]
        found = found or [part for node in body for part in normalize.comprehensions(node)]
        if len(found) != 1:
            raise UsageError(
                self._why_no_loop_was_found([node.lineno for node in found], bool(loops))
            )
        self.source.refuse_magics(loop := found[0])
        if isinstance(loop, ast.For):
            at = body.index(loop)
            exec(self.source.compile(body[:at]), self.namespace)
            if self._loop(loop, frozenset()):
                exec(self.source.compile(loop.orelse), self.namespace)
            return self._finish(body[at + 1 :])
        _Replace(loop).visit(self.source.tree)
        self.namespace[_HOOK] = lambda: self._comprehension(loop)
        try:
            return self._finish(body)
        finally:
            self.namespace.pop(_HOOK, None)

    def _why_no_loop_was_found(self, lines: list[int], loops: bool) -> str:
        if lines:
            kind = "loops" if loops else "comprehensions"
            return (
                f"--loop splits one loop, and this cell has {kind} on lines "
                f"{', '.join(map(str, lines))}. Give the slow one a cell of its own."
            )
        for node in syntax.own_nodes(*self.source.tree.body):
            if isinstance(node, syntax.LOOPS):
                why = "it is inside another statement"
                if isinstance(node, ast.While):
                    why = "a `while` loop has no items to share out"
                return (
                    f"--loop cannot split {self.source.cite(node)}: {why}. "
                    "Write a `for` loop with no indentation; a `with` or `if` can go inside it."
                )
        return "--loop needs a `for` loop or a comprehension at the top level of the cell."

    def _finish(self, statements: list[ast.stmt]) -> Any:
        body, last = self.source.compile_with_value(statements)
        exec(body, self.namespace)
        return eval(last, self.namespace) if last else None

    def _loop(self, loop: ast.For, hidden: frozenset[str]) -> bool:
        """Run the loop, and return whether it reached its end, so that its `else` is due."""
        source, namespace, options = self.source, self.namespace, self.options
        if unknown := self.private - namespace.keys():
            raise UsageError(f"--private {min(unknown)}: the notebook has no `{min(unknown)}`.")
        DeclarationRemover().generic_visit(loop)
        value = eval(source.compile(loop.iter), namespace)
        if not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__"):
            options = options.with_(workers=0)  # Python then raises its own error.
        if (workers := options.worker_count) == 0:
            return serial.run(source, loop, value, namespace, options)
        rewriter = normalize.LoopRewriter(source, loop, value, namespace)
        lookups = rewriter.index_kernel_only_parts()
        added = {*lookups, normalize.INDEX} if lookups else set()
        namespace.update(lookups)
        try:
            rewriter.flatten(workers)
            rewritten = bool(hidden) or rewriter.loop is not loop
            loop, value = rewriter.loop, rewriter.items
            outline = outline_of(source, loop, rewritten=rewritten)
            refusals.check_readable(source, outline)
            plan = Plan(source, outline, namespace, self.private, hidden | added)
            try:
                refusals.check(plan)
            except CannotSplit as found:
                summary.warn_of_serial(found.line, found.problem, found.remedy)
            else:
                return LoopRunner(plan, value, options, self.lease).execute()
            return serial.run(source, loop, value, namespace, options)
        finally:
            for name in added:
                namespace.pop(name, None)
            objects.forget_types()

    def _comprehension(self, node: normalize.Comprehension) -> Any:
        namespace = self.namespace
        loop, result, own = normalize.as_loop(node, namespace)
        hidden = frozenset({*own, normalize.RESULT})
        # A lambda may go on reading its variable, under the name that it was given.
        local = hidden - syntax.reads(*(n for n in ast.walk(loop) if isinstance(n, ast.Lambda)))
        undo = Undo(namespace, local)
        for name in local:
            namespace.pop(name, None)
        namespace[normalize.RESULT] = result
        try:
            self._loop(loop, hidden)
        finally:
            undo.restore()
        return result


class _Replace(ast.NodeTransformer):
    def __init__(self, comprehension: ast.expr) -> None:
        self._comprehension = comprehension

    def visit(self, node: ast.AST) -> Any:
        if node is self._comprehension:
            return syntax.expression(f"{_HOOK}()", node)
        return super().visit(node)
