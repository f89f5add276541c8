"""This module gives workers their environment variables, and tells which need new workers."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from nbpar.system.launch import LAUNCHER_VARIABLE
from . import thread_limits

_BACKEND = "module://nbpar.runtime.worker.figures"

#: Libraries read the variables with these prefixes only once, when they are first used.
_IMPORT_TIME = (
    *("PYTHON", "LD_", "DYLD_", "LC_", "LANG", "TZ", "MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_"),
    *("OPENBLAS_", "NPY_", "NUMPY_", "NUMBA_", "SCIPY_", "PANDAS_", "POLARS_", "ARROW_"),
    *("SKLEARN_", "CUDA_", "CUBLAS_", "HIP_", "ROCR_", "NCCL_", "TORCH", "PYTORCH_", "ATEN_"),
    *("TF_", "JAX_", "XLA_", "KERAS_", "HF_", "TRANSFORMERS_", "TOKENIZERS_", "NBPAR_"),
    *("OPENCV_", "RAYON_", "VECLIB_"),
)
#: Importing scikit-learn or torch sets these, and nbpar sets the thread counts for each run.
_HARMLESS = (
    "KMP_DUPLICATE_LIB_OK",
    "KMP_INIT_AT_FORK",
    "TORCHINDUCTOR_CACHE_DIR",
    *thread_limits.ALWAYS_SET,
)


class Environment(NamedTuple):
    """This is the environment variables at one moment."""

    #: The variables as the system encodes them, which is quick to compare.
    encoded: dict[Any, Any]
    variables: dict[str, str]
    #: The variables whose change needs new workers.
    import_time: dict[str, str]


_latest = [Environment({}, {}, {})]


def current() -> Environment:
    """Return the environment. The result is reused, because decoding is slow: do not change it."""
    encoded = getattr(os.environ, "_data", os.environ)
    if (latest := _latest[0]).encoded != encoded:
        encoded, variables = dict(encoded), dict(os.environ)
        names = (n for n in variables if n.startswith(_IMPORT_TIME) and n not in _HARMLESS)
        latest = _latest[0] = Environment(encoded, variables, {n: variables[n] for n in names})
    return latest


def for_worker(variables: Mapping[str, str], threads: int) -> dict[str, str]:
    return {**variables, **thread_limits.variables(variables, threads), "MPLBACKEND": _BACKEND}


def adopt(wanted: dict[str, str]) -> None:
    """Make ``wanted`` this process's whole environment, apart from the id of its launcher."""
    now = current().variables
    if LAUNCHER_VARIABLE in now:
        wanted = {**wanted, LAUNCHER_VARIABLE: now[LAUNCHER_VARIABLE]}
    if now != wanted:
        for name in now.keys() - wanted.keys():
            del os.environ[name]
        os.environ.update({name: v for name, v in wanted.items() if now.get(name) != v})
