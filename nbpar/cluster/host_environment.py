"""Which of the notebook's environment, path and folder make sense on another machine."""

from __future__ import annotations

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

#: By name, a variable's new value, or None if it was removed.
Changes = dict[str, str | None]


def _at_start() -> dict[str, str]:
    with contextlib.suppress(psutil.Error, OSError):
        return psutil.Process().environ()
    return ENVIRONMENT_AT_IMPORT


# Windows can only tell the environment as it is now, so the one at import counts too.
_EARLIER = _at_start(), ENVIRONMENT_AT_IMPORT


def changes() -> Changes:
    """What the notebook has set. What it was started with describes its machine, and has secrets."""
    now = environment.current().variables
    found: Changes = {
        name: now.get(name)
        for earlier in _EARLIER
        for name in now.keys() | earlier.keys()
        if now.get(name) != earlier.get(name) or name.startswith("NBPAR_")
    }
    found.pop("NBPAR_HOST", None)
    return found | {"PYTHONHASHSEED": now.get("PYTHONHASHSEED", POOL.hash_seed)}


def changed(own: Mapping[str, str], by: Changes) -> dict[str, str]:
    return {name: value for name, value in {**own, **by}.items() if value is not None}


def leaving(context: bytes) -> bytes:
    """In the notebook. In the path, None stands for the host's own."""
    whole: ProcessState = pickle.loads(context)
    path: list[str | None] = []
    for entry in whole.path:
        if not entry or is_users_file(os.path.join(entry, "module.py")):
            path.append(entry)
        elif None not in path:
            path.append(None)
    parts: dict[str, Any] = {"path": path, "environ": changes()}
    return pickle.dumps(whole._replace(**parts), 5)


def arriving(context: bytes, own: Mapping[str, str]) -> tuple[bytes, str | None]:
    """On the host. Also returns the notebook's folder if there is none such here."""
    whole: Any = pickle.loads(context)
    path = [folder for entry in whole.path for folder in (sys.path if entry is None else [entry])]
    missing = whole.cwd if whole.cwd and not os.path.isdir(whole.cwd) else None
    whole = whole._replace(
        cwd=os.getcwd() if missing else whole.cwd,
        path=list(dict.fromkeys(path + sys.path)),
        environ=changed(own, whole.environ),
    )
    return pickle.dumps(whole, 5), missing
