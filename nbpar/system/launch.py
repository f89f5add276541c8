"""What starting a Python process looks like on every system."""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
from typing import Any

#: A child shares one page with its starter. The launcher keeps the first bytes for itself.
PAGE_SIZE = 4096
PAGE_RESERVED = 16
#: Where Windows workers are between runs.
IDLE_FOLDER = sys.base_prefix


def search_path() -> list[str]:
    """``sys.path`` for a child, which must find this copy of nbpar whatever its folder is."""
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [*(entry for entry in sys.path if isinstance(entry, str)), package_parent]


def command(entry: str, path: list[str], *args: object) -> list[str]:
    """The command that calls ``entry`` ("module:function"). It never runs the user's script."""
    module, function = entry.split(":")
    flags = vars(subprocess)["_args_from_interpreter_flags"]()
    code = f"import sys; sys.path[:] = {path!a}; import {module} as m; m.{function}(*{args!a})"
    # -u also unbuffers C's stdout, so that printf in an extension shows up live.
    return [sys.executable, *flags, "-u", "-c", code]


def resolve(entry: str) -> Any:
    module, function = entry.split(":")
    return getattr(importlib.import_module(module), function)


def leave_folder() -> None:
    """For an idle worker: Windows cannot delete or rename a folder that a process is in."""
    if sys.platform == "win32":
        os.chdir(IDLE_FOLDER)
