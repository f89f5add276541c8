"""This module parses a cell into a syntax tree whose line numbers are those that the user sees."""

import ast
import os
from dataclasses import dataclass
from types import CodeType
from typing import Any

from IPython.core.error import UsageError

_RUN_THEIR_CELL = "%%time", "%%timeit", "%%capture", "%%prun"


@dataclass
class Source:
    """This is a cell's text and its syntax tree. Only `parse_cell` needs an IPython shell."""

    #: The lines are as the user typed them, and the code is the same cell as plain Python.
    lines: list[str]
    code: str
    filename: str
    tree: ast.Module
    compiler_flags: int = 0

    def line(self, number: int) -> str:
        return self.lines[min(number, len(self.lines)) - 1].strip()

    def brief(self, node: ast.expr) -> str:
        """Return the node as the user wrote it, on one short line."""
        text = " ".join((ast.get_source_segment(self.code, node) or ast.unparse(node)).split())
        return text if len(text) <= 60 else f"{text[:57]}..."

    def compile(self, part: list[ast.stmt] | ast.expr) -> CodeType:
        tree = ast.Module(part, []) if isinstance(part, list) else ast.Expression(part)
        mode = "exec" if isinstance(part, list) else "eval"
        code: CodeType = compile(tree, self.filename, mode, self.compiler_flags, True)
        return code

    def compile_with_value(self, statements: list[ast.stmt]) -> tuple[CodeType, CodeType | None]:
        """Compile the statements, and separately a last expression whose value is to be shown."""
        if statements and isinstance(last := statements[-1], ast.Expr):
            text = self.lines[min(last.end_lineno or 0, len(self.lines)) - 1]
            if not text.encode()[last.end_col_offset :].lstrip().startswith(b";"):
                return self.compile(statements[:-1]), self.compile(last.value)
        return self.compile(statements), None

    def refuse_magics(self, part: ast.AST) -> None:
        """Raise `UsageError` if a part of the cell that goes to the workers needs IPython."""
        for node in ast.walk(part):
            if isinstance(node, ast.Name) and node.id == "get_ipython":
                raise UsageError(
                    f"{self.cite(node)}: magics and `!` commands cannot run in workers. "
                    "Move it to another cell, or use plain Python such as subprocess.run()."
                )

    def refuse_awaits(self, node: ast.AST) -> None:
        if isinstance(node, (ast.Await, ast.AsyncFor, ast.AsyncWith)):
            raise UsageError(
                f"{self.cite(node)}: workers have no running event loop. "
                "Put this in an `async def main()`, and call asyncio.run(main())."
            )
        if not isinstance(node, ast.AsyncFunctionDef):
            for child in ast.iter_child_nodes(node):
                self.refuse_awaits(child)

    def cite(self, node: ast.stmt | ast.expr) -> str:
        return f"line {node.lineno} ({self.line(node.lineno)})"


def _refuse_cell_magic(body: str) -> None:
    """Raise `UsageError` if a cell magic is the first thing below ``%%nbpar``."""
    lines = (line.strip() for line in body.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "")
    if not first.startswith("%%"):
        return
    if (magic := first.split()[0]) == "%%nbpar":
        raise UsageError("The cell has %%nbpar twice. Put all the flags on the first line.")
    advice = f"Swap the lines, so that {magic} comes first and %%nbpar second."
    if magic not in _RUN_THEIR_CELL:
        advice += f" That works only if {magic} runs its cell as Python in the notebook."
    raise UsageError(f"{magic} cannot run in workers. {advice}")


def _debugged_text(shell: Any, body: str) -> str | None:
    """Return the running cell's whole text, if Jupyter's debugger has written it to a file.

    Breakpoints are set in that file, and its name comes from the text.
    """
    running = shell.displayhook.exec_result
    text: str = running.info.raw_cell if running else ""
    is_this_cell = text.startswith("%%") and body.strip() in text
    return (
        text if is_this_cell and os.path.exists(shell.compile.get_code_name(text, "", 0)) else None
    )


def parse_cell(shell: Any, line: str, body: str) -> Source:
    """Parse the cell ``%%nbpar line`` as IPython would, and register its text for tracebacks."""
    _refuse_cell_magic(body)
    lines = [f"%%nbpar {line}".rstrip(), *body.splitlines()]
    # A comment stands in for the magic's own line, and the blank lines that IPython strips return.
    padding = "\n" * body[: len(body) - len(body.lstrip())].count("\n")
    code = f"#{lines[0]}\n{padding}{shell.transform_cell(body)}"
    number = shell.execution_count
    if len(getattr(shell.history_manager, "input_hist_raw", ())) == number:
        number -= 1  # IPython 9 has already counted this cell.
    filename = shell.compile.cache(code, number, raw_code=_debugged_text(shell, body) or code)
    tree = shell.transform_ast(shell.compile.ast_parse(code, filename))
    flags = shell.compile.flags & ~ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    source = Source(lines, code, filename, tree, flags)
    source.refuse_awaits(tree)
    source.compile(tree.body)  # This finds the errors that parsing does not, as a stray `break`.
    return source
