"""Runs a notebook in a real kernel, and prints its headings, code and output."""

from __future__ import annotations

import sys
import textwrap
from typing import Any

import nbformat
from nbclient import NotebookClient


def show(cell: Any, **_: Any) -> None:
    print(textwrap.indent(cell.source, "│ ", lambda _: True))
    for output in cell.outputs:
        print(output.get("text") or output.get("data", {}).get("text/plain", "") + "\n", end="")
    print(flush=True)


if __name__ == "__main__":
    notebook = nbformat.read(sys.argv[1], as_version=4)
    NotebookClient(notebook, timeout=300, on_cell_executed=show).execute()
