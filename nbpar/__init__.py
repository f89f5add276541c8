"""Run a notebook's functions and data on every core, with one copy of the data."""

import importlib as _importlib
import sys as _sys
from typing import TYPE_CHECKING as _TYPE_CHECKING
from typing import Any as _Any

from .errors import (
    ForkBombError,
    LoopError,
    MemoryLimitError,
    NbparError,
    TaskTimeout,
    TransferError,
    WorkerDied,
)
from .runtime.common import at_import as _at_import
from .runtime.common.import_hook import ImportHook as _ImportHook

# A user's process imports all the public functions at once. A later import could find the user's
# files in place of standard modules, and would register nbpar's exit handlers after the user's.
# A worker must not load the kernel's side, so there each function is imported on first use.
# `system.launch.command` marks the processes that nbpar starts.
if _TYPE_CHECKING or not hasattr(_sys.modules.get("__main__"), "started_by_nbpar"):
    from .api import (
        apply,
        configure,
        get_context,
        imap,
        install,
        map,
        per_worker,
        pin,
        report,
        setup,
        shutdown,
        spawn,
        stats,
        uninstall,
    )
    from .executor import Executor
    from .runtime.jobs.job import Job
    from .sharding import shard
    from .sharing import share
    from .store.results import load
else:
    #: The modules of the public names that are not in `api`.
    _HOMES = {
        "Executor": "executor",
        "Job": "runtime.jobs.job",
        "load": "store.results",
        "shard": "sharding",
        "share": "sharing",
    }

    def __getattr__(name: str) -> _Any:
        if name not in __all__:
            raise AttributeError(f"module 'nbpar' has no attribute {name!r}")
        module = _importlib.import_module(f"nbpar.{_HOMES.get(name, 'api')}")
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.1.0"
__all__ = [
    "Executor",
    "ForkBombError",
    "Job",
    "LoopError",
    "MemoryLimitError",
    "NbparError",
    "TaskTimeout",
    "TransferError",
    "WorkerDied",
    "apply",
    "configure",
    "get_context",
    "imap",
    "install",
    "load",
    "map",
    "per_worker",
    "pin",
    "report",
    "setup",
    "shard",
    "share",
    "shutdown",
    "spawn",
    "stats",
    "uninstall",
]


def load_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.load(shell)


def unload_ipython_extension(shell: _Any) -> None:
    from .notebook import extension

    extension.unload(shell)


# The rest links the runtime to the layers above it, which it may not import.


def _notebook_reporter(quiet: bool, background: bool, as_job: bool) -> _Any:
    if "IPython" not in _sys.modules:
        return None
    from .notebook.display.choice import for_notebook

    return for_notebook(quiet, background, as_job)


def _notebook_cells() -> _Any:
    if "IPython" not in _sys.modules:
        return None
    from .notebook.history import cells

    return cells()


def _install_in_worker(_: _Any) -> None:
    from .mp.patching import install

    install()


def _register_with_joblib(name: str) -> None:
    from .adapters.joblib_internals import is_supported

    if is_supported(joblib := _sys.modules.get(name)):
        from .joblib_backend.backend import NbparBackend

        joblib.register_parallel_backend("nbpar", NbparBackend)  # type: ignore[union-attr]


_ImportHook(["joblib"], _register_with_joblib)
_register_with_joblib("joblib")
_at_import.REPORTER_FACTORIES.append(_notebook_reporter)
_at_import.CELL_HISTORIES.append(_notebook_cells)
_at_import.ON_IMPORT.update(
    dict.fromkeys(("multiprocessing", "multiprocess", "joblib"), _install_in_worker)
)
_at_import.PRELOADED.append("nbpar.mp")
if "IPython" in _sys.modules and not hasattr(_sys.modules.get("__main__"), "started_by_nbpar"):
    from .notebook import error_notes as _error_notes

    _error_notes.show_in_tracebacks()
