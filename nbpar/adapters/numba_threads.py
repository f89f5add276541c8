"""This adapter reads and limits numba's number of threads, without starting those threads.

numba's public functions start them. That fixes its threading layer before the user's code can choose
one, and with GNU OpenMP it makes numba fail in every later fork.
"""

import sys
from typing import Any

#: This module of numba's has its threads.
MODULE = "numba.np.ufunc.parallel"


def chosen_count() -> int | None:
    """Return the number that this thread has given to ``numba.set_num_threads``, if any."""
    parallel: Any = sys.modules.get(MODULE)
    if not getattr(parallel, "_is_initialized", False):
        return None
    threads: int = parallel.get_num_threads()
    return None if threads == parallel.NUM_THREADS else threads


def limit(parallel: Any, threads: int) -> None:
    """Have numba use at most this many threads: now, or else from when it starts them."""
    threads = min(threads, parallel.NUM_THREADS)
    if parallel._is_initialized:
        parallel.set_num_threads(threads)
    elif load := getattr(parallel, "_load_threading_functions", None):
        load = getattr(load, "__wrapped__", load)

        def load_and_limit(library: Any) -> None:
            load(library)
            parallel._set_num_threads(threads)

        vars(load_and_limit)["__wrapped__"] = load
        parallel._load_threading_functions = load_and_limit
