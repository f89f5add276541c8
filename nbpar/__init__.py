"""Run a notebook's functions and data on every core, with one copy of the data."""

import sys as _sys
from typing import Any as _Any

from .api import configure, imap, map, per_worker, shutdown, spawn
from .errors import (
    ForkBombError,
    LoopError,
    MemoryLimitError,
    NbparError,
    TaskTimeout,
    TransferError,
    WorkerDied,
)
from .runtime import reporter as _reporter
from .sharding import shard

__version__ = "0.1.0"

__all__ = [
    "ForkBombError",
    "LoopError",
    "MemoryLimitError",
    "NbparError",
    "TaskTimeout",
    "TransferError",
    "WorkerDied",
    "configure",
    "imap",
    "map",
    "per_worker",
    "shard",
    "shutdown",
    "spawn",
]

# The only ways up into `notebook`. Both wait until IPython is known to be there.


def load_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.unload(shell)


def _offer_notebook_reporter(quiet: bool) -> _reporter.Reporter | None:
    if "IPython" not in _sys.modules:
        return None
    from .notebook.reporter import offer

    return offer(quiet)


_reporter.offers.append(_offer_notebook_reporter)
