"""This module holds the parts of starting a Python process that every system shares."""

import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

from nbpar.adapters.stdlib_internals import interpreter_flags

#: A child shares one page with the process that asked for it. The first bytes are the launcher's.
PAGE_SIZE = 4096
PAGE_RESERVED = 16
#: Windows workers wait in this folder between runs.
IDLE_FOLDER = sys.base_prefix
#: On POSIX, a launcher's id is in this environment variable of every process that descends from it.
LAUNCHER_VARIABLE = "STARTED_BY_NBPAR"


def search_path() -> list[str]:
    """Return ``sys.path`` for a child, which must find this copy of nbpar from any folder."""
    package_parent = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    return [*(entry for entry in sys.path if isinstance(entry, str)), package_parent]


def command(entry: str, path: list[str], *args: object) -> list[str]:
    """Return the command that calls ``entry`` ("module:function"), never the user's script."""
    module, function = entry.split(":")
    setup = f"import sys; sys.path[:] = {path!a}; started_by_nbpar = True"
    code = f"{setup}; import {module} as m; m.{function}(*{args!a})"
    # -u also unbuffers C's stdout, so that printf in an extension shows up live.
    return [sys.executable, *interpreter_flags(), "-u", "-c", code]


def resolve(entry: str) -> Any:
    module, function = entry.split(":")
    return getattr(importlib.import_module(module), function)


def before_fork(note: Callable[[], object]) -> None:
    """Call ``note`` whenever this process is about to fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=note)


def after_fork(reset: Callable[[], object]) -> None:
    """Call ``reset`` in each forked copy of this process. Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
