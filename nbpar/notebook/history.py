"""This module gives the runtime the text and the numbers of the cells that have run."""

from collections.abc import Callable
from typing import Any

from IPython import get_ipython

from nbpar.adapters.ipython_internals import cell_lines


def cells() -> tuple[list[str], Callable[[str], str]] | None:
    """Return each cell as plain Python, and the function that makes a magic's text so too."""
    if (shell := get_ipython()) is None or shell.history_manager is None:
        return None
    return shell.history_manager.input_hist_parsed, shell.transform_cell


def cell_label(shell: Any, filename: str) -> str | None:
    """Return a label such as "Cell In[3]" for the file name that IPython gave to a cell."""
    if hasattr(shell.compile, "format_code_name"):
        label = shell.compile.format_code_name(filename)
        return " ".join(label) if label else None
    # IPython 7 does not keep the number, so look for the cell's text in the history.
    if not (lines := cell_lines(filename)) or shell.history_manager is None:
        return None
    text = "".join(lines).strip()
    if text.startswith("#%%nbpar"):  # `parse_cell` has made a comment of the magic's line.
        text, history = text[1:], shell.history_manager.input_hist_raw
    else:
        history = shell.history_manager.input_hist_parsed
    numbers = [number for number, cell in enumerate(history) if cell.strip() == text]
    return f"Cell In[{numbers[-1]}]" if numbers else None
