"""Finds the loop in a cell, and runs the cell around it."""

from __future__ import annotations

import argparse
import ast
from typing import Any

from IPython.core.error import UsageError

from nbpar.notebook import flags
from nbpar.notebook.loop.analysis import normalize, outline, syntax
from nbpar.notebook.loop.compile import programs
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.loop.iteration_log import CannotSplit
from nbpar.notebook.loop.tracking import objects
from nbpar.notebook.source import Source
from nbpar.runtime.common.options import Options

from . import refusals, serial, summary
from .loop_runner import LoopRunner

_HOOK = "__nbpar_comprehension"
_MISSING = object()


def private_names(arguments: argparse.Namespace) -> frozenset[str]:
    """Checks the flags that go with --loop."""
    if not arguments.loop:
        raise UsageError("--private goes with --loop. Without it, every variable is private.")
    if arguments.out:
        raise UsageError("--loop leaves its variables in the notebook, so it takes no --out.")
    if arguments.ddp or arguments.keep:
        raise UsageError("--ddp and --keep are for a cell that every rank runs, so not for --loop.")
    return frozenset(flags.names("--private", arguments.private))


class _Cell:
    def __init__(
        self, namespace: dict[str, Any], source: Source, options: Options, private: frozenset[str]
    ) -> None:
        self.namespace, self.source, self.options = namespace, source, options
        self.private = private

    def run(self) -> Any:
        body = self.source.tree.body
        loops = [node for node in body if isinstance(node, ast.For)]
        found: list[ast.For | normalize.Comprehension] = [*loops]
        found = found or [part for node in body for part in normalize.comprehensions(node)]
        if len(found) != 1:
            raise UsageError(self._no_single_loop([node.lineno for node in found], bool(loops)))
        self.source.refuse_magics(loop := found[0])
        if isinstance(loop, ast.For):
            at = body.index(loop)
            self._execute(body[:at])
            if self._loop(loop, frozenset()):
                self._execute(loop.orelse)
            return self._finish(body[at + 1 :])
        _Replace(loop).visit(self.source.tree)
        self.namespace[_HOOK] = lambda: self._comprehension(loop)
        try:
            return self._finish(body)
        finally:
            self.namespace.pop(_HOOK, None)

    def _no_single_loop(self, lines: list[int], loops: bool) -> str:
        if lines:
            kind = "loops" if loops else "comprehensions"
            return (
                f"--loop splits one loop, and this cell has {kind} on lines "
                f"{', '.join(map(str, lines))}. Give the slow one a cell of its own."
            )
        for node in (n for s in self.source.tree.body for n in syntax.own_nodes(s)):
            if isinstance(node, syntax.LOOPS):
                why = (
                    "a `while` loop has no items to share out"
                    if isinstance(node, ast.While)
                    else "it is inside another statement"
                )
                return (
                    f"--loop cannot split line {node.lineno} ({self.source.text(node)}): {why}. "
                    "Write a `for` loop with no indentation; a `with` or `if` can go inside it."
                )
        return "--loop needs a `for` loop or a comprehension at the top level of the cell."

    def _execute(self, statements: list[ast.stmt]) -> None:
        if statements:
            exec(self.source.compile(ast.Module(statements, [])), self.namespace)

    def _finish(self, statements: list[ast.stmt]) -> Any:
        if not statements:
            return None
        body, last = self.source.split(statements)
        exec(body, self.namespace)
        return eval(last, self.namespace) if last else None

    def _loop(self, loop: ast.For, hidden: frozenset[str]) -> bool:
        source, namespace, options = self.source, self.namespace, self.options
        if unknown := self.private - namespace.keys():
            raise UsageError(f"--private {min(unknown)}: the notebook has no `{min(unknown)}`.")
        programs.prepare(loop)
        value = eval(source.compile(ast.Expression(loop.iter)), namespace)
        if not hasattr(type(value), "__iter__") and not hasattr(type(value), "__getitem__"):
            options = options.with_(workers=0)  # for Python's own error
        if (workers := options.worker_count) == 0:
            return serial.run(source, loop, value, namespace, options)
        written = loop
        loop, value, lookups = normalize.with_fixtures_apart(source, loop, value, namespace)
        added = {*lookups, normalize.INDEX} if lookups else set()
        namespace.update(lookups)
        try:
            loop, value = normalize.flattened(source, loop, value, namespace, workers)
            text = outline.of(source, loop, rewritten=bool(hidden) or loop is not written)
            refusals.check_readable(source, text)
            plan = Plan(source, text, namespace, self.private, hidden | added)
            try:
                refusals.check(plan)
            except CannotSplit as found:
                summary.warn_of_serial(found.line, found.problem, found.remedy)
            else:
                return LoopRunner(plan, value, namespace, options).execute()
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
        lambdas = [part for part in ast.walk(loop) if isinstance(part, ast.Lambda)]
        lasting = {name for part in lambdas for name in syntax.reads(part)}
        before = {name: namespace.pop(name, _MISSING) for name in hidden - lasting}
        namespace[normalize.RESULT] = result
        try:
            self._loop(loop, hidden)
        finally:
            for name, value in before.items():
                namespace.pop(name, None)
                if value is not _MISSING:
                    namespace[name] = value
        return result


class _Replace(ast.NodeTransformer):
    def __init__(self, comprehension: ast.expr) -> None:
        self._comprehension = comprehension

    def visit(self, node: ast.AST) -> Any:
        if node is self._comprehension:
            return syntax.expression(f"{_HOOK}()", node)
        return super().visit(node)


def run(
    namespace: dict[str, Any], source: Source, options: Options, private: frozenset[str]
) -> Any:
    """Returns the value of the cell's last expression."""
    return _Cell(namespace, source, options, private).run()
