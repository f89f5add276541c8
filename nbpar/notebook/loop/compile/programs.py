"""This module compiles a split loop's two programs. A cell that is run again reuses them.

Each program is a function whose variables are the notebook's globals. Its parameters are:

    worker   __item        the item
             __record      appends a value to the log
             __recorder    the `Recorder`, for all else that a worker does
    kernel   __iterations  yields each iteration's `__read`, which returns its log's next value
             __bind        sets the notebook's variables from a dict
             __replay      the `Replay`, for all else that the kernel does
"""

import ast
import functools
import types
from collections.abc import Iterable
from typing import Any

from nbpar.notebook.loop.analysis import syntax
from nbpar.notebook.loop.analysis.outline import CACHED_LOOPS, Outline
from nbpar.notebook.loop.analysis.symbols import SymbolTable
from nbpar.notebook.loop.analysis.syntax import Block, template
from nbpar.notebook.loop.messages import WorkerProgram
from nbpar.notebook.source import Source
from .split import Splitter


class _Instrumenter(syntax.StatementTransformer):
    """This makes the workers' program report deleted names, and exceptions that it would hide.

    It also drops the recorder's calls that have nothing to check, which slow a quick iteration.
    """

    def __init__(self, final_line: int, checked_lines: set[int]) -> None:
        self._final_line, self._checked_lines = final_line, checked_lines

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        match node.value:
            case ast.Call(
                ast.Name("__record"),
                [ast.Call(ast.Attribute(_, "operand"), [value, ast.Constant(line)])] as arguments,
            ) if line == self._final_line:
                arguments[0] = value
            case ast.Call(ast.Attribute(ast.Name("__recorder"), "reached"), [ast.Constant(line)]):
                return node if line in self._checked_lines else None
        return node

    def visit_Delete(self, node: ast.Delete) -> Block:
        return [node, *template(f"__recorder.deleted({sorted(syntax.binds(node))!r})", node)]

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        self.generic_visit(node)
        node.body[:0] = template(f"__recorder.caught({node.name!r})", node)
        return node

    def visit_With(self, node: ast.With) -> ast.With:
        self.generic_visit(node)
        form = "try:\n BODY\nexcept NameError:\n __recorder.caught(None)\n raise"
        node.body = template(form, node, BODY=node.body)
        return node


class _Prober(syntax.StatementTransformer):
    """This has the recorder look for changes after each statement that might make one."""

    def visit(self, node: ast.AST) -> Any:
        if not isinstance(node, (ast.Expr, ast.Assign, ast.AugAssign)):
            return super().visit(node)
        calls = (ast.unparse(call.func) for call in syntax.calls(node))
        may_change = syntax.writes(node) or any(name[:2] != "__" for name in calls)
        return [node, *template(f"__recorder.probe({node.lineno})", node)] if may_change else node


def function_code(
    source: Source, loop: ast.For, parameters: str, names: Iterable[str], body: Block
) -> types.CodeType:
    """Compile a function that sets ``names`` as globals, and looks like the cell in a traceback."""
    declared = "".join(f" global {name}\n" for name in sorted(names))
    (function,) = template(f"def f({parameters}):\n{declared} BODY", loop, BODY=body)
    function.lineno = 1  # IPython numbers a traceback's lines from here.
    module = source.compile([ast.fix_missing_locations(function)])
    code = next(c for c in module.co_consts if isinstance(c, types.CodeType))
    titles: Any = {name: "<module>" for name in ("co_name", "co_qualname") if hasattr(code, name)}
    return code.replace(**titles)


class Programs:
    """This is the compiled code for both sides of a loop. It holds none of the user's objects."""

    def __init__(self, source: Source, loop: ast.For, symbols: SymbolTable) -> None:
        splitter = Splitter(loop, symbols)
        self.symbols, self.ownership, self.split = symbols, splitter.ownership, splitter.result
        self.worker_body, self.kernel_body = splitter.body.worker, splitter.body.kernel
        self.used_in_kernel = symbols.used_by(*self.kernel_body)
        starred = (node for node in ast.walk(loop.target) if isinstance(node, ast.Starred))
        others = syntax.binds(*loop.body, *starred) | {*symbols.carried, *symbols.choices.private}
        #: These loop variables are the item's own parts from start to end, and `unpack` sets them.
        self.item_names = syntax.binds(loop.target) - others - self.ownership.handovers.keys()
        self.unpack = source.compile(template("TARGET = __item", loop, TARGET=loop.target))
        form = "for __read in __iterations:\n BODY\nelse:\n return True"
        body = template(form, loop, BODY=self.kernel_body)
        parameters = "__iterations, __bind, __replay"
        self.replay = function_code(source, loop, parameters, symbols.bound, body)
        self.worker = self._worker_program(source, loop)

    def _worker_program(self, source: Source, loop: ast.For) -> WorkerProgram:
        symbols, split, handovers = self.symbols, self.split, self.ownership.handovers
        private, copied = symbols.choices.private, symbols.choices.copied
        absent = (symbols.bound | symbols.carried.keys()) - private - copied - split.read_early
        sent = (symbols.used_by(*split.in_workers) | private | copied) - absent
        read_by_both = (self.used_in_kernel & sent & symbols.mutable) - split.read_early - copied
        read_later, lines = split.used_later(), [node.lineno for node in split.in_kernel]
        last_line = lines[-1] if lines else loop.lineno
        checked = set(lines) if read_by_both else read_later.keys() | split.break_lines
        form = "TARGET = __item\nBODY"
        if syntax.jumps(*self.worker_body):  # `break` and `continue` need a loop to leave.
            form = "for __once in (0,):\n TARGET = __item\n BODY"
        body = template(form, loop, TARGET=loop.target, BODY=syntax.copied(self.worker_body))
        instrumenter = _Instrumenter(0 if last_line in read_later else last_line, checked)
        body = instrumenter.visit(ast.Module(body, [])).body
        probing = _Prober().visit(ast.Module(syntax.copied(body), [])).body
        temporaries = symbols.bound - {*symbols.carried, *private, *copied, *handovers}
        parameters = "__item, __record, __recorder"
        return WorkerProgram(
            function_code(source, loop, parameters, symbols.bound, body),
            function_code(source, loop, parameters, symbols.bound, probing),
            copies=None,
            sent=tuple(sorted(sent)),
            absent=frozenset(absent),
            private=private,
            bound=frozenset(symbols.bound),
            read_by_both=tuple(sorted(read_by_both)),
            temporaries=tuple(sorted(temporaries)),
            handed_over=tuple(sorted(handovers)),
            maybe_carried=frozenset(symbols.maybe_carried - symbols.carried.keys()),
            read_later=read_later,
            changed_later=split.used_later(changed=True),
            written_early=frozenset(split.written_early),
            inner_lines=frozenset(split.inner_lines),
            break_lines=frozenset(split.break_lines),
            last_line=last_line,
            ends_in_worker=split.ends_in_worker,
            may_mutate=split.may_mutate,
            may_skip=bool(split.skipping),
        )


@functools.lru_cache(CACHED_LOOPS)
def _cache_for(_: Outline) -> list[Programs]:
    return []


def programs_for(source: Source, outline: Outline, symbols: SymbolTable) -> Programs:
    """Return the loop's programs, from the cache if its names had the same roles recently."""
    cache = _cache_for(outline)
    if not (found := next((each for each in cache if each.symbols == symbols), None)):
        found = Programs(source, outline.loop, symbols)
        cache[:] = *cache[-7:], found
    return found
