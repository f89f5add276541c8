"""This module lists the source text of the notebook's cells, or of the main script."""

import ast
import functools
import linecache
import re
from typing import Any, NamedTuple

from nbpar.adapters.ipython_internals import cell_lines

_CELL_MAGIC = "get_ipython().run_cell_magic("


class SourceText(NamedTuple):
    """This is one cell or script, as plain Python."""

    filename: str
    text: str


def texts_of(namespace: dict[str, Any], word: str) -> list[SourceText]:
    """Return the cells or the script that contain a word. The one that ran last comes last."""
    script, history = namespace.get("__file__"), namespace.get("In")
    history = tuple(history) if type(history) is list else ()
    if not all(type(text) is str for text in history):  # It is the user's own variable.
        history = ()
    texts = _texts(script if type(script) is str else None, history, tuple(linecache.cache))
    return [source for source in texts if word in source.text]


@functools.lru_cache(maxsize=1)
def _texts(
    script: str | None, history: tuple[str, ...], files: tuple[str, ...]
) -> list[SourceText]:
    found = [SourceText(script, "".join(linecache.getlines(script)))] if script else []
    for name in files:
        if lines := cell_lines(name):
            found.append(SourceText(name, "".join(lines)))
    by_text = {source.text.strip(): source for source in found}
    for text in history:
        text = _body_of_magic(text) if text.startswith(_CELL_MAGIC) else text
        by_text[text.strip()] = by_text.pop(text.strip(), SourceText("<cell>", text))
    return list(by_text.values())


def _body_of_magic(text: str) -> str:
    """Return the code under a cell magic such as ``%%time``, which IPython keeps as a string."""
    match parse(text).body:
        case [ast.Expr(ast.Call(args=[_, _, ast.Constant(str() as body)]))]:
            return body
    return ""


@functools.lru_cache(maxsize=128)
def parse(text: str) -> ast.Module:
    """Return a text's syntax tree, which is empty if the text is not Python."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def attributes_assigned(namespace: dict[str, Any], name: str) -> set[str]:
    """Return each ``x`` for which the source has an assignment to ``name.x``."""
    pattern = rf"\b{re.escape(name)}\.(\w+)\s*=(?!=)"
    sources = texts_of(namespace, f"{name}.")
    return {found for source in sources for found in re.findall(pattern, source.text)}


def postpones_annotations(namespace: dict[str, Any]) -> bool:
    """Return whether the source has ``from __future__ import annotations``."""
    pattern = r"(?m)^from __future__ import .*\bannotations\b"
    return any(re.search(pattern, source.text) for source in texts_of(namespace, "__future__"))
