"""Compiles a split loop's two programs. A cell that is run again reuses them."""

from __future__ import annotations

import ast
import copy
import functools
import types
from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.facts import SymbolTable
from nbpar.notebook.loop.analysis.outline import REMEMBERED, Outline
from nbpar.notebook.loop.analysis.syntax import Block, template
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.source import Source

from .split import Splitter


class _InFunction(ast.NodeTransformer):
    """Makes top-level statements fit for a function in which their names are global."""

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*syntax.DEFERRED, ast.expr)) else super().visit(node)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Global(self, node: ast.Global) -> ast.stmt:
        return ast.copy_location(ast.Pass(), node)


def prepare(loop: ast.For) -> None:
    _InFunction().generic_visit(loop)


class _Reporting(ast.NodeTransformer):
    """Tells the worker of deleted names, and of exceptions before the user's code hides them.

    Also drops the calls that would have nothing to do, which count in a quick iteration.
    """

    def __init__(self, unwatched: int, stops: set[int]) -> None:
        self._unwatched, self._stops = unwatched, stops

    def visit(self, node: ast.AST) -> Any:
        return node if isinstance(node, (*syntax.DEFERRED, ast.expr)) else super().visit(node)

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        match node.value:
            case ast.Call(
                ast.Name("__record"),
                [ast.Call(ast.Attribute(_, "operand"), [value, ast.Constant(line)])] as arguments,
            ) if line == self._unwatched:
                arguments[0] = value
            case ast.Call(ast.Attribute(ast.Name("__io"), "reached"), [ast.Constant(line)]):
                return node if line in self._stops else None
        return node

    def visit_Delete(self, node: ast.Delete) -> Block:
        return [node, *template(f"__io.deleted({sorted(syntax.binds(node))!r})", node)]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.generic_visit(node)
        node.body[:0] = template(f"__io.caught({node.name!r})", node)
        return node

    def visit_With(self, node: ast.With) -> ast.With:
        self.generic_visit(node)
        form = "try:\n BODY\nexcept NameError:\n __io.caught(None)\n raise"
        node.body = template(form, node, BODY=node.body)
        return node


def function_code(
    source: Source, loop: ast.For, parameters: str, names: Iterable[str], body: Block
) -> types.CodeType:
    """Code that runs as the cell's top level does, but with some names of its own."""
    declared = "".join(f" global {name}\n" for name in sorted(names))
    tree = ast.Module(template(f"def f({parameters}):\n{declared} BODY", loop, BODY=body), [])
    tree.body[0].lineno = 1  # IPython numbers a traceback's lines from here.
    module = source.compile(ast.fix_missing_locations(tree))
    code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    titles: Any = {name: "<module>" for name in ("co_name", "co_qualname") if hasattr(code, name)}
    return code.replace(**titles)


class Programs:
    def __init__(self, source: Source, loop: ast.For, symbols: SymbolTable) -> None:
        split = Splitter(loop, symbols)
        self.symbols, self.ownership, self.split_result = (
            symbols,
            split.ownership,
            split.split_result,
        )
        self.notebook = split.pair.notebook
        #: The names that the notebook's program can use.
        self.used_in_kernel = symbols.through(
            name for node in self.notebook for name in syntax.reads(node)
        )
        #: The loop variables that are the item's own parts from start to end.
        starred = (node for node in ast.walk(loop.target) if isinstance(node, ast.Starred))
        others = syntax.binds(*loop.body, *starred) | {*symbols.carried, *symbols.private}
        self.item_names = syntax.binds(loop.target) - others - split.ownership.handovers.keys()
        form = "for __take in __iterations:\n BODY\nelse:\n return True"
        body = template(form, loop, BODY=self.notebook)
        self.replay = function_code(source, loop, "__iterations, __put, __run", symbols.bound, body)
        assign = template("TARGET = __item", loop, TARGET=loop.target)
        self.unpack = source.compile(ast.Module(assign, []))
        self.workers = self._for_workers(source, loop, split.pair.workers)

    def _for_workers(self, source: Source, loop: ast.For, half: Block) -> WorkerProgram:
        symbols, split_result, handovers = self.symbols, self.split_result, self.ownership.handovers
        read = symbols.through(name for node in split_result.sent for name in syntax.reads(node))
        absent = (
            (symbols.bound | symbols.carried.keys()) - symbols.private - split_result.read_early
        )
        sent = (read | symbols.private) - absent
        common = self.used_in_kernel & sent - split_result.read_early
        later = split_result.used_after()
        last_line = split_result.kept[-1].lineno if split_result.kept else loop.lineno
        lines = {node.lineno for node in split_result.kept}
        stops = lines if common & symbols.mutable else later.keys() | split_result.breaks
        form = "for __once in (0,):\n TARGET = __item\n BODY"
        if not syntax.jumps(half):
            form = "TARGET = __item\nBODY"
        body = ast.Module(template(form, loop, TARGET=loop.target, BODY=copy.deepcopy(half)), [])
        _Reporting(0 if last_line in later else last_line, stops).visit(body)
        return WorkerProgram(
            function_code(source, loop, "__item, __record, __io", symbols.bound, body.body),
            sent=tuple(sorted(sent)),
            absent=frozenset(absent),
            private=symbols.private,
            own=frozenset(symbols.bound),
            common=tuple(sorted(common & symbols.mutable)),
            temporaries=tuple(
                sorted(symbols.bound - {*symbols.carried, *symbols.private, *handovers})
            ),
            handed_over=tuple(sorted(handovers)),
            maybe_carried=frozenset(symbols.maybe_carried - symbols.carried.keys()),
            later=later,
            changed_later=split_result.used_after(changed=True),
            late=frozenset(split_result.late),
            inner_lines=frozenset(split_result.repeated),
            break_lines=frozenset(split_result.breaks),
            last_line=last_line,
            may_mutate=split_result.may_mutate,
            may_skip=bool(split_result.skipping),
        )


@functools.lru_cache(REMEMBERED)
def _made_for(_: Outline) -> list[Programs]:
    return []


def of(source: Source, outline: Outline, symbols: SymbolTable) -> Programs:
    made = _made_for(outline)
    if not (found := next((each for each in made if each.symbols == symbols), None)):
        found = Programs(source, outline.loop, symbols)
        made[:] = *made[-3:], found
    return found
