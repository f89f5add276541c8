"""`%load_ext nbpar` registers the magics, and keeps the workers warm between cells."""

import contextlib
from typing import Any

from IPython import get_ipython

from nbpar import api, system
from nbpar.adapters.ipykernel_internals import before_shutdown
from nbpar.errors import NbparError
from nbpar.runtime.pool.local import POOL
from . import magics
from .display import top
from .keeping import KEPT


def _after_cell(_: object) -> None:
    KEPT.drop_stale(get_ipython().user_global_ns)
    # The next run reports a bad setting; here it would repeat under every cell.
    with contextlib.suppress(NbparError, OSError):
        POOL.warm(only_if_running=True)


def load(shell: Any) -> None:
    shell.register_magic_function(magics.cell_magic, "cell", "nbpar")
    shell.register_magic_function(magics.line_magic, "line", "nbpar")
    # Below a cell's first line, IPython reads `%%nbpar` as a line magic of this name.
    shell.register_magic_function(magics.misplaced_cell_magic, "line", "%nbpar")
    shell.input_transformers_cleanup.append(magics.allow_help_alone)
    shell.events.register("post_run_cell", _after_cell)
    if system.KERNEL_KILLS_WORKERS and hasattr(shell, "kernel"):
        before_shutdown(shell.kernel, POOL.shutdown)
    POOL.warm()


def unload(shell: Any) -> None:
    for kind in ("cell", "line"):
        shell.magics_manager.magics[kind].pop("nbpar", None)
    shell.magics_manager.magics["line"].pop("%nbpar", None)
    shell.input_transformers_cleanup.remove(magics.allow_help_alone)
    shell.events.unregister("post_run_cell", _after_cell)
    top.close()
    api.shutdown()
