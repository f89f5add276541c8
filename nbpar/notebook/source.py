"""A cell's text as a syntax tree whose line numbers are those that the user sees."""

from __future__ import annotations

import ast
from types import CodeType
from typing import Any

from IPython.core.error import UsageError


class Source:
    def __init__(self, shell: Any, line: str, body: str) -> None:
        self._shell = shell
        self._lines = [f"%%nbpar {line}".rstrip(), *body.splitlines()]
        # Comments stand in for the magic's own line, and for the blank lines that IPython strips.
        blank = len(body) - len(body.lstrip())
        padding = "\n" * body[:blank].count("\n")
        code = self._code = f"#{self._lines[0]}\n{padding}{shell.transform_cell(body)}"
        # Tracebacks read the text from here. IPython 9 has already counted this cell.
        number = shell.execution_count
        history = getattr(shell.history_manager, "input_hist_raw", ())
        if len(history) == number:
            number -= 1
        self.filename: str = shell.compile.cache(code, number, raw_code=code)
        self.tree: ast.Module = shell.transform_ast(shell.compile.ast_parse(code, self.filename))
        self._refuse_awaits(self.tree)
        self.compile(
            self.tree
        )  # for the errors that parsing does not find, such as a stray `break`

    def text(self, node: ast.stmt | ast.expr) -> str:
        return self.line(node.lineno)

    def line(self, number: int) -> str:
        return self._lines[min(number, len(self._lines)) - 1].strip()

    def brief(self, node: ast.expr) -> str:
        """The node as the user wrote it, on one short line."""
        text = " ".join((ast.get_source_segment(self._code, node) or ast.unparse(node)).split())
        return text if len(text) <= 60 else f"{text[:57]}..."

    def compile(self, tree: ast.Module | ast.Expression) -> CodeType:
        mode = "eval" if isinstance(tree, ast.Expression) else "exec"
        code: CodeType = compile(
            tree,
            self.filename,
            mode,
            self._shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT,
            True,
        )
        return code

    def split(self, part: list[ast.stmt] | None = None) -> tuple[CodeType, CodeType | None]:
        """The statements, and apart from them the last expression if its value is to be shown."""
        statements = self.tree.body if part is None else part
        *body, last = statements or [ast.Pass()]
        if isinstance(last, ast.Expr):
            rest = (
                self._lines[-1]
                if not last.end_lineno
                else self._lines[min(last.end_lineno, len(self._lines)) - 1]
            )
            if not rest.encode()[last.end_col_offset :].lstrip().startswith(b";"):
                return self.compile(ast.Module(body, [])), self.compile(ast.Expression(last.value))
        return self.compile(ast.Module(statements, [])), None

    def refuse_magics(self, part: ast.AST) -> None:
        """For the part of the cell that goes to the workers."""
        for node in ast.walk(part):
            if isinstance(node, ast.Name) and node.id == "get_ipython":
                raise UsageError(
                    f"line {node.lineno} ({self.text(node)}): magics and `!` commands cannot run in "
                    "workers. Move it to another cell, or use plain Python such as subprocess.run()."
                )

    def _refuse_awaits(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith)):
            raise UsageError(
                f"line {node.lineno} ({self.text(node)}): workers have no running event loop. "
                "Put this in an `async def main()`, and call asyncio.run(main())."
            )
        if not isinstance(node, ast.AsyncFunctionDef):
            for child in ast.iter_child_nodes(node):
                self._refuse_awaits(child)
