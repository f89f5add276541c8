"""These helpers analyse and split a loop's text with no kernel and no process."""

import ast
import textwrap

from nbpar.notebook.loop.analysis.outline import Outline
from nbpar.notebook.loop.compile.plan import Plan
from nbpar.notebook.source import Source


def parse(cell):
    """Return a cell's `Source`. Its first statement is on line 1."""
    code = textwrap.dedent(cell).strip()
    return Source(code.splitlines(), code, "<cell>", ast.parse(code))


def notebook(setup=""):
    """Return the variables of a notebook that has run ``setup``, and has `xs` and `slow`."""
    namespace = {"__name__": "__main__"}
    exec(f"xs = [1, 2, 3]\ndef slow(x): return x * x\n{textwrap.dedent(setup)}", namespace)
    return namespace


def plan_for(cell, setup="", private=()):
    source = parse(cell)
    return Plan(source, Outline(source.tree.body[0]), notebook(setup), frozenset(private))


def text_of(*nodes):
    """Return the nodes as lines of Python."""
    return ast.unparse(ast.fix_missing_locations(ast.Module(list(nodes), []))).splitlines()
