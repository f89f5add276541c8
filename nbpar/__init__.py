"""Run a notebook's functions and data on every core, with one copy of the data."""

import sys as _sys
from typing import Any as _Any

from .api import (
    configure,
    get_context,
    imap,
    install,
    map,
    per_worker,
    shutdown,
    spawn,
    stats,
    uninstall,
)
from .errors import (
    ForkBombError,
    LoopError,
    MemoryLimitError,
    NbparError,
    TaskTimeout,
    TransferError,
    WorkerDied,
)
from .executor import Executor
from .runtime.common import hooks as _hooks
from .runtime.run import reporter as _reporter
from .sharding import shard
from .sharing import share
from .store.results import load

__version__ = "0.1.0"

__all__ = [
    "Executor",
    "ForkBombError",
    "LoopError",
    "MemoryLimitError",
    "NbparError",
    "TaskTimeout",
    "TransferError",
    "WorkerDied",
    "configure",
    "get_context",
    "imap",
    "install",
    "load",
    "map",
    "per_worker",
    "shard",
    "share",
    "shutdown",
    "spawn",
    "stats",
    "uninstall",
]

# The only ways up into `notebook`. Both wait until IPython is known to be there.


def load_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.unload(shell)


def _offer_notebook_reporter(quiet: bool, background: bool) -> _reporter.Reporter | None:
    if "IPython" not in _sys.modules:
        return None
    from .notebook.display.reporter import offer

    return offer(quiet, background)


_reporter.offers.append(_offer_notebook_reporter)


def _install_in_worker(_: _Any) -> None:
    from .mp.patching import install

    install()


_hooks.ON_IMPORT["multiprocessing"] = _hooks.ON_IMPORT["multiprocess"] = _install_in_worker
