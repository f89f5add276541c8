"""This module gives the source that the user has run: a notebook's cells, or a script."""

import contextlib
import functools
import json
import os
import pathlib
import re
import sys
import tokenize
from collections.abc import Callable
from types import FrameType

from nbpar.runtime.common.at_import import CELL_HISTORIES

_ARGUMENT = re.compile(r"""'[^']+'|"[^"]+"|\S+""")
#: These begin the name of the code outside any function. IPython 7.34 uses the second.
_TOP_LEVEL = "<module>", "<cell line: "


def cells() -> tuple[list[str], Callable[[str], str]]:
    """Return the cells so far, and a function that makes a magic's text plain Python."""
    for history in CELL_HISTORIES:
        if found := history():
            return found
    return _script(str(vars(sys.modules["__main__"]).get("__file__", ""))), str


def _read(file: str) -> list[str]:
    try:
        with tokenize.open(file) as source:
            return [source.read()]
    except (OSError, SyntaxError, ValueError):  # A prompt and a worker have no file.
        return []


_script = functools.cache(_read)


def run_by_magic(arguments: str) -> list[str]:
    """Return the script, or the cells of the notebook, that ``%run`` runs with these arguments."""
    for word in _ARGUMENT.findall(arguments):
        name = os.path.expanduser(word.strip("\"'"))
        for file in (name, f"{name}.py"):
            if file.endswith((".py", ".ipy")) and (found := _read(file)):
                return found
        if name.endswith(".ipynb"):
            with contextlib.suppress(OSError, ValueError, LookupError):
                notebook = json.loads(pathlib.Path(name).read_bytes())
                return ["".join(c["source"]) for c in notebook["cells"] if c["cell_type"] == "code"]
    return []


def running_line() -> float:
    """Return the line that the running cell or script has got to."""
    frame: FrameType | None = sys._getframe()
    namespace, line = vars(sys.modules["__main__"]), float("inf")
    while frame:
        if frame.f_globals is namespace and frame.f_code.co_name.startswith(_TOP_LEVEL):
            line = frame.f_lineno or line
        frame = frame.f_back
    return line
