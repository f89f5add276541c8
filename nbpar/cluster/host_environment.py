"""This module adapts the kernel's environment, path and folder to another machine."""

import contextlib
import os
import pickle
import sys
from collections.abc import Mapping
from typing import Any

import psutil

from nbpar.runtime.common.at_import import ENVIRONMENT_AT_IMPORT
from nbpar.runtime.pool.local import POOL
from nbpar.runtime.sync import environment
from nbpar.runtime.sync.process_state import ProcessState
from nbpar.transfer.code.code_names import is_users_file

#: This maps a variable's name to its new value, or to None if it was removed.
Changes = dict[str, str | None]


def _at_start() -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().environ()
    return ENVIRONMENT_AT_IMPORT


# Windows can only tell the environment as it is now, so the one at import counts too.
_EARLIER = _at_start(), ENVIRONMENT_AT_IMPORT


def changes() -> Changes:
    """Return what the kernel has set. What it inherited describes its machine, and has secrets."""
    now = environment.current().variables
    found: Changes = {
        name: now.get(name)
        for earlier in _EARLIER
        for name in now.keys() | earlier.keys()
        if now.get(name) != earlier.get(name) or name.startswith("NBPAR_")
    }
    found.pop("NBPAR_HOST", None)
    return found | {"PYTHONHASHSEED": now.get("PYTHONHASHSEED", POOL.hash_seed)}


def apply(own: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**own, **changes}.items() if value is not None}


def export_state(pickled: bytes) -> bytes:
    """Make the kernel's process state portable. In its path, None stands for the host's own."""
    state: ProcessState = pickle.loads(pickled)
    path: list[str | None] = []
    for entry in state.path:
        if not entry or is_users_file(os.path.join(entry, "module.py")):
            path.append(entry)
        elif None not in path:
            path.append(None)
    parts: dict[str, Any] = {"path": path, "environ": changes(), "umask": None}
    return pickle.dumps(state._replace(**parts), 5)


def import_state(pickled: bytes, own: Mapping[str, str]) -> tuple[bytes, str | None]:
    """Fit a portable state to this host. Also return the kernel's folder if it is missing here."""
    state: Any = pickle.loads(pickled)
    path = [folder for entry in state.path for folder in (sys.path if entry is None else [entry])]
    missing = state.cwd if state.cwd and not os.path.isdir(state.cwd) else None
    state = state._replace(
        cwd=os.getcwd() if missing else state.cwd,
        path=list(dict.fromkeys(path + sys.path)),
        environ=apply(own, state.environ),
    )
    return pickle.dumps(state, 5), missing
