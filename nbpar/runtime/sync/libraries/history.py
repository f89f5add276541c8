"""This module gives the source that the user has run: a notebook's cells, or a script."""

import functools
import sys
import tokenize
from collections.abc import Callable
from types import FrameType

from nbpar.runtime.common.at_import import CELL_HISTORIES


def cells() -> tuple[list[str], Callable[[str], str]]:
    """Return the cells so far, and a function that makes a magic's text plain Python."""
    for history in CELL_HISTORIES:
        if found := history():
            return found
    return _script(str(vars(sys.modules["__main__"]).get("__file__", ""))), str


@functools.cache
def _script(file: str) -> list[str]:
    try:
        with tokenize.open(file) as source:
            return [source.read()]
    except (OSError, SyntaxError, ValueError):  # This is an interactive prompt, or a worker.
        return []


def running_line() -> float:
    """Return the line that the running cell or script has got to."""
    frame: FrameType | None = sys._getframe()
    namespace, line = vars(sys.modules["__main__"]), float("inf")
    while frame:
        if frame.f_globals is namespace and frame.f_code.co_name == "<module>":
            line = frame.f_lineno or line
        frame = frame.f_back
    return line
