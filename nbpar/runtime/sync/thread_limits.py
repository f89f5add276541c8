"""This module keeps the libraries in a worker to its share of the CPUs.

BLAS, OpenMP, torch, OpenCV, numba and tokenizers 1 can be told a new number of threads for each run.
polars, earlier tokenizers and Apple's Accelerate read a variable once, and keep that number for the
life of the process. So a worker that has one of these reports its number, and the pool gives it only
to runs with the same share.

A number that the user has chosen for a library wins over the share. For BLAS, OpenMP and torch the
user chooses with the ``threads`` option.
"""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbpar import system
from nbpar.adapters import numba_threads

ALWAYS_SET = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
)
#: By module, the variable that it reads once. numpy stands for Accelerate, if it is built on that.
_READ_ONCE = {
    "polars": "POLARS_MAX_THREADS",
    "tokenizers": "RAYON_NUM_THREADS",
    "numpy": "VECLIB_MAXIMUM_THREADS",
}
_OPENCV_VARIABLE = "OPENCV_FOR_THREADS_NUM"
#: `ThreadLimits.limit` acts on these modules.
LIBRARIES = ("torch", "cv2", numba_threads.MODULE, *_READ_ONCE)

#: nbpar has given these variables to this worker. To its own workers they are not the user's choice.
_supplied: dict[str, str] = {}


def variables(users: Mapping[str, str], threads: int) -> dict[str, str]:
    """Return the variables to add to the user's, for a worker with this many threads."""
    unset = (name for name in _READ_ONCE.values() if name not in users)
    return dict.fromkeys((*ALWAYS_SET, *unset), str(threads))


def without_supplied(environ: dict[str, str]) -> dict[str, str]:
    """Return this process's variables without the thread counts that the user did not choose."""
    if not _supplied:
        return environ
    return {name: value for name, value in environ.items() if _supplied.get(name) != value}


def chosen_counts() -> dict[str, int]:
    """Return, by module, the numbers of threads that the user has set by calling a library."""
    chosen = {}
    with contextlib.suppress(KeyError, AttributeError):  # It is not imported, or only partly.
        cv2 = sys.modules["cv2"]
        if cv2.getNumThreads() != cv2.getNumberOfCPUs():
            chosen["cv2"] = cv2.getNumThreads()
    with contextlib.suppress(KeyError, AttributeError):  # It has this function from version 1.
        if (most := sys.modules["tokenizers"].get_max_threads()) < system.granted_cpus():
            chosen["tokenizers"] = most
    if numba := numba_threads.chosen_count():
        chosen[numba_threads.MODULE] = numba
    # In a worker these are its share, which its own workers must divide.
    return {} if _supplied else chosen


@contextlib.contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Have BLAS and torch use this many threads inside the block."""
    from threadpoolctl import threadpool_limits

    with contextlib.ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        stack.enter_context(threadpool_limits(threads))
        yield


class ThreadLimits:
    """This applies each run's number of threads in a worker."""

    def __init__(self) -> None:
        self._threads = 1
        self._chosen: dict[str, int] = {}
        self._checked: set[str] = set()
        #: The number of threads that a library here can no longer change, or 0.
        self.fixed = 0

    def begin_run(self, users: Mapping[str, str], threads: int, chosen: dict[str, int]) -> None:
        """Limit the libraries that are imported. The run's environment must be in place."""
        _supplied.clear()
        _supplied.update(variables(users, threads))
        self._chosen = chosen
        if threads != self._threads:
            from threadpoolctl import threadpool_limits

            threadpool_limits(threads)
            self._threads = threads
        for name in LIBRARIES:
            if name in sys.modules:
                self.limit(name)

    def limit(self, name: str) -> None:
        """Limit one of `LIBRARIES`, which is imported."""
        module, threads = sys.modules[name], self._chosen.get(name, self._threads)
        if name == "torch":
            if module.get_num_threads() != threads:
                module.set_num_threads(threads)
        elif name == "cv2":
            if name not in self._chosen and os.environ.get(_OPENCV_VARIABLE):
                threads = -1  # This is OpenCV's default, which it takes from the variable.
            if hasattr(module, "setNumThreads"):  # It may be a module of the user's.
                module.setNumThreads(threads)
        elif name == numba_threads.MODULE:
            if name not in self._chosen and os.environ.get("NUMBA_NUM_THREADS"):
                threads = sys.maxsize
            numba_threads.limit(module, threads)
        elif name == "tokenizers" and hasattr(module, "set_max_threads"):
            # Its default may be one less than nbpar's count of CPUs, so a choice only lowers the share.
            module.set_max_threads(min(threads, self._threads))
        elif name not in self._checked:
            self._checked.add(name)
            if _READ_ONCE[name] in _supplied and (name != "numpy" or _uses_accelerate(module)):
                self.fixed = threads


def _uses_accelerate(numpy: Any) -> bool:
    with contextlib.suppress(TypeError, KeyError, AttributeError):  # This is numpy before 1.26.
        return bool(
            numpy.show_config("dicts")["Build Dependencies"]["blas"]["name"] == "accelerate"
        )
    return False
