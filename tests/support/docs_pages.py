"""This module finds and checks the examples and links of a Markdown page.

Each ```python block is a notebook cell, and a page's cells run in order in one kernel. A cell may
not raise or warn. Comments that a reader does not see say the rest:

    <!-- test                   a hidden cell, for set-up or asserts
    paths = ["a", "b"]
    -->
    <!-- raises: LoopError -->  the next block fails with this error
    <!-- warns -->              the next block warns
    <!-- not run: REASON -->    the next block is only checked for syntax

A ```text block straight after a cell is its output. Each line must occur in what the cell showed,
and `...` matches anything.
"""

import ast
import re
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from support.kernel import without_colour

_PARTS = re.compile(
    r"^<!-- test\n(?P<hidden>.*?)^-->$"
    r"|^(?:<!-- (?P<mark>[^\n]*?) -->\n)?```python\n(?P<code>.*?)^```$"
    r"(?:\n+```text\n(?P<output>.*?)^```$)?"
    r"|^```(?P<language>\w*)\n.*?^```$"
    r"|(?P<stray>^ *<!--|^ +```python)",
    re.MULTILINE | re.DOTALL,
)
_MARK = re.compile(r"raises: (?P<raises>\w+)|(?P<warns>warns)|not run: (?P<reason>.+)|")


@dataclass
class Cell:
    line: int
    code: str
    output: str = ""
    raises: str | None = None
    warns: bool = False
    runs: bool = True


def cells(text):
    found = []
    for part in _PARTS.finditer(text):
        line = text.count("\n", 0, part.start()) + 1
        mark = _MARK.fullmatch(part["mark"] or "")
        if not mark or part["stray"] or part["language"] in ("py", "python3", "ipython", "pycon"):
            raise ValueError(f"line {line} would not be run: {part[0].splitlines()[0]}")
        if code := part["hidden"] or part["code"]:
            output, warns = part["output"] or "", bool(mark["warns"])
            found.append(Cell(line, code, output, mark["raises"], warns, not mark["reason"]))
    return found


def check(kernel, cell):
    """Run the cell, and assert that it does what the page says."""
    if not cell.runs:
        ast.parse(TransformerManager().transform_cell(re.sub(r"\A%%.*\n", "", cell.code)))
        return
    reply = kernel.attempt(cell.code)
    displays = (display.get("text/plain") for display in reply.displays)
    error = reply.error and f"{reply.error}: {reply.message}"
    parts = [reply.stdout, reply.stderr, *displays, reply.value, error, reply.traceback]
    shown = without_colour("\n".join(filter(None, parts)))
    where = f"the cell at line {cell.line} showed:\n{shown}"
    assert reply.error == cell.raises, where
    assert bool(re.search(r"\wWarning: ", reply.stderr)) == cell.warns, where
    for line in cell.output.splitlines():
        pattern = ".*".join(r"\s+".join(map(re.escape, part.split())) for part in line.split("..."))
        assert re.search(pattern, shown), f"{line!r} is missing; {where}"


def _prose(text):
    return re.sub(r"^```.*?^```$|<!--.*?-->", "", text, flags=re.MULTILINE | re.DOTALL)


def anchors(text):
    """Return the anchors that GitHub makes from the headings."""
    headings = re.findall(r"^#+ (.*)", _prose(text), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(text):
    """Return the links' targets inside the repository."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", _prose(text)))
    return [target for target in targets if not re.match(r"\w+:", target)]


def broken_links(page):
    broken = []
    for link in links(page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if anchor.startswith("nbpar."):
            continue  # It is made from a docstring, and building the site checks it.
        if not target.exists() or (anchor and anchor not in anchors(target.read_text("utf-8"))):
            broken.append(link)
    return broken
