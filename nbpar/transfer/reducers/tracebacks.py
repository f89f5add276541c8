"""This module turns tracebacks into plain data, and back.

tblib does this too, but its frames have no first line or columns: IPython then shows the wrong
lines of a cell, and Python underlines the wrong part of a line.
"""

import ast
import itertools
import sys
from collections.abc import Mapping, Sequence
from types import CellType, CodeType, FrameType, FunctionType, TracebackType
from typing import Any, NamedTuple

from nbpar.transfer.code.code_names import PACKAGE_FOLDER, nested

_DEEPEST = 200
#: This function ends with only the given variables. `raise None` fails without looking up a name.
_FUNCTION = """
def outer(__values):
    def stub({arguments}):
        nonlocal __values
        [{names}] = __values
        del __values
        raise None
"""


class Frame(NamedTuple):
    """This is one frame of a traceback, as plain data."""

    file: str
    function: str
    module: str
    first_line: int
    #: These are the line, last line, column and last column of what was running.
    span: tuple[int, int, int, int]


class FrameVariables(NamedTuple):
    """These are a frame's variables by name, and the names of those that are its arguments."""

    arguments: list[str]
    values: dict[str, Any]


def frames_of(error: BaseException) -> list[Frame]:
    """Return an error's traceback without nbpar's frames."""
    return [_describe(link) for link in _links_of(error)]


def variables_of(
    error: BaseException, known: Mapping[FrameType, FrameVariables]
) -> list[FrameVariables | None]:
    """Return the ``known`` variables for each of the error's `frames_of`."""
    return [known.get(link.tb_frame) for link in _links_of(error)]


def _links_of(error: BaseException) -> list[TracebackType]:
    links, link = [], error.__traceback__
    while link:
        if not link.tb_frame.f_code.co_filename.startswith((PACKAGE_FOLDER, "<frozen importlib")):
            links.append(link)
        link = link.tb_next
    del links[_DEEPEST // 2 : -_DEEPEST // 2]
    return links


def line_of(link: TracebackType) -> int:
    """Return a traceback entry's line. An interrupt can land on an instruction that has none, such
    as the jump that ends a loop's body. The last line before it then stands in."""
    if (link.tb_lineno or 0) > 0:
        return link.tb_lineno
    code = link.tb_frame.f_code
    earlier = [line for start, _, line in code.co_lines() if line and start <= link.tb_lasti]
    return earlier[-1] if earlier else code.co_firstlineno


def relink(link: TracebackType, rest: TracebackType | None) -> TracebackType:
    """Return a copy of a traceback entry that goes on with ``rest``. IPython cannot show a frame
    that stopped on no line, so such a frame gets a stand-in."""
    if line_of(link) != link.tb_lineno:
        link = _raise_at(_describe(link))
    return TracebackType(rest, link.tb_frame, link.tb_lasti, link.tb_lineno)


def _describe(link: TracebackType) -> Frame:
    code, line = link.tb_frame.f_code, line_of(link)
    positions: Any = getattr(code, "co_positions", tuple)()  # Python 3.10 has none.
    span: Any = next(itertools.islice(positions, max(0, link.tb_lasti) // 2, None), (None,))
    if None in span or span[0] != line:
        span = line, line, 0, 0
    module = str(link.tb_frame.f_globals.get("__name__", ""))
    return Frame(code.co_filename, code.co_name, module, code.co_firstlineno, span)


def traceback_of(
    frames: list[Frame], variables: Sequence[FrameVariables | None] = ()
) -> TracebackType | None:
    chain = None
    for frame, known in reversed(list(itertools.zip_longest(frames, variables))):
        chain = relink(_raise_at(frame, known), chain)
    return chain


def _raise_at(frame: Frame, variables: FrameVariables | None = None) -> TracebackType:
    """Make a real frame, which only running code can do, by running a `raise` at the same spot."""
    arguments, values = variables or ([], {})
    # A debugger finds in the frame's globals what this process has under the module's name.
    module = sys.modules.get(frame.module) if variables else None
    scope = getattr(module, "__dict__", None) or {"__name__": frame.module}
    try:
        if frame.function == "<module>":
            exec(_compiled_at(frame, "raise None"), scope, dict(values))
        else:
            source = _FUNCTION.format(arguments=", ".join(arguments), names=", ".join(values))
            cell = CellType(list(values.values()))
            stub = FunctionType(_compiled_at(frame, source), scope, closure=(cell,))
            stub(*map(values.get, arguments))
    except TypeError as error:
        link = error.__traceback__
    assert link
    assert link.tb_next
    return link.tb_next


def _compiled_at(frame: Frame, source: str) -> CodeType:
    """Return the source's innermost code, with the frame's names and positions."""
    line, last_line, column, last_column = frame.span
    for node in ast.walk(tree := ast.parse(source)):
        if isinstance(node, (ast.stmt, ast.expr)):
            node.lineno, node.end_lineno = line, last_line
            node.col_offset, node.end_col_offset = column, last_column
        if isinstance(node, ast.FunctionDef):
            node.lineno = min(frame.first_line, line)
    *_, code = nested(compile(tree, frame.file, "exec", dont_inherit=True))
    names: Any = {n: frame.function for n in ("co_name", "co_qualname") if hasattr(code, n)}
    return code.replace(**names)
