"""This module gives the runtime the text of the cells that have run."""

from collections.abc import Callable

from IPython import get_ipython


def cells() -> tuple[list[str], Callable[[str], str]] | None:
    """Return each cell as plain Python, and the function that makes a magic's text so too."""
    if (shell := get_ipython()) is None or shell.history_manager is None:
        return None
    return shell.history_manager.input_hist_parsed, shell.transform_cell
