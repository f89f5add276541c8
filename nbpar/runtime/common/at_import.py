"""This module holds what `import nbpar` records before the rest of nbpar is loaded."""

import os
import random
from collections.abc import Callable
from typing import Any

from nbpar.adapters.dynamo_internals import allow_cleared_globals

ENVIRONMENT_AT_IMPORT = dict(os.environ)
RANDOM_STATE_AT_IMPORT = random.getstate()[1]
#: By module name, what a worker does as soon as that module is imported.
ON_IMPORT: dict[str, Callable[[Any], object]] = {"torch._dynamo.utils": allow_cleared_globals}
#: Each may return a `Reporter` that suits the surroundings better than the terminal's. Its
#: arguments say whether the run is quiet, whether it is a pool's or a process's, and whether a job's.
REPORTER_FACTORIES: list[Callable[[bool, bool, bool], Any]] = []
#: Each may return the cells that have run, and a function that makes a magic's text plain Python.
CELL_HISTORIES: list[Callable[[], tuple[list[str], Callable[[str], str]] | None]] = []
#: If the notebook has imported one of these, the template does too, in this order. They are slow to
#: import, and safe to fork afterwards.
PRELOADED = ["numpy", "numpy.random", "pandas", "scipy", "sklearn", "torch", "torch._dynamo"]
