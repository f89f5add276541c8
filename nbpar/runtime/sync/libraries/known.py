"""This module lists what nbpar knows of particular libraries.

`LIBRARIES` has the settings that cannot be found by looking, because they are kept in C, or that
are often changed by other libraries. The rest lists the state that must not be copied at all.
"""

import contextlib
import enum
import io
import logging
import pickle
import sys
from collections.abc import Callable
from typing import Any

from nbpar.runtime.common.quiet import quietly
from nbpar.transfer.objects.type_checks import ATOMS
from .paths import Path, is_a, package_of

#: The state of these modules belongs to one process, or nbpar gives it to workers in another way.
_LEFT_ALONE_NAMES = """
    abc asyncio atexit builtins concurrent dataclasses enum faulthandler gc importlib linecache
    logging multiprocessing nt operator os pdb posix random resource signal site subprocess sys
    threading tracemalloc typing unittest warnings weakref
    IPython anywidget comm distributed google.colab ipykernel ipywidgets joblib.parallel
    matplotlib._pylab_helpers matplotlib.backends matplotlib.pyplot matplotlib_inline multiprocess
    nbpar nest_asyncio numpy.random pylab threadpoolctl torch.distributed torch.multiprocessing
"""
_LEFT_ALONE = tuple(f"{name}." for name in _LEFT_ALONE_NAMES.split())
#: Of those, these may still have a function replaced, as in ``warnings.warn = ignore``.
_PATCHABLE = ("builtins", "matplotlib.pyplot", "random", "warnings")
#: By package, the functions whose whole effect is in `LIBRARIES`, or must stay in the notebook.
_CARRIED = {
    "csv": "field_size_limit",
    "decimal": "getcontext localcontext setcontext",
    "jax": "update",
    "joblib": "Parallel parallel_backend parallel_config",
    "locale": "setlocale",
    "matplotlib": "interactive rc rc_context rcdefaults set_loglevel use",
    "numpy": "errstate seterr",
    "sklearn": "config_context set_config",
    "torch": """autocast enable_grad no_grad set_autocast_dtype set_autocast_enabled
        set_default_device set_default_dtype set_default_tensor_type set_detect_anomaly
        set_float32_matmul_precision set_grad_enabled use_deterministic_algorithms""",
}
#: A function that mentions one of these names sets something that workers get in another way.
CARRIED_NAMES = {"environ", "filterwarnings", "putenv", "rcParams", "setLevel", "simplefilter"}


def is_left_alone(path: Path, obj: object = None) -> bool:
    """Return whether the object at a path must never be looked into."""
    by_table = type(obj).__name__ == "RcParams" or type(obj).__module__ in ("decimal", "os")
    return (
        by_table
        or is_a(obj, io.IOBase, logging.Logger)
        or f"{path.module}.".removeprefix("_").startswith(_LEFT_ALONE)  # C modules start with _.
    )


def may_be_patched(holder: Path) -> bool:
    return not holder.steps and holder.module in _PATCHABLE


def is_carried(module: str, function: str) -> bool:
    return function in _CARRIED.get(package_of(module), "").split()


_PANDAS_OPTIONS = (
    "display.max_rows",
    "display.max_columns",
    "display.max_colwidth",
    "display.precision",
    "display.width",
    "future.infer_string",
    "mode.copy_on_write",
)


def _read_torch(torch: Any) -> dict[str, Any]:
    # get_default_device() would start CUDA to learn the device's index.
    device = getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)
    state = {
        "dtype": str(torch.get_default_dtype()).removeprefix("torch."),
        "device": str(device.device) if device else None,
        "grad": torch.is_grad_enabled(),
        "anomaly": (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
    }
    with contextlib.suppress(RuntimeError):  # The precision was set for each backend.
        state["matmul"] = torch.get_float32_matmul_precision()
    with contextlib.suppress(TypeError, AttributeError):  # This is torch before 2.4.
        state["autocast"] = [
            (kind, torch.is_autocast_enabled(kind), str(torch.get_autocast_dtype(kind))[6:])
            for kind in ("cpu", "cuda")
        ]
    return state


def _write_torch(torch: Any, state: dict[str, Any]) -> None:
    now = _read_torch(torch)
    changed = {name: value for name, value in state.items() if now.get(name) != value}
    if "dtype" in changed:
        torch.set_default_dtype(getattr(torch, state["dtype"]))
    if "device" in changed:
        torch.set_default_device(state["device"])
    if "grad" in changed:
        torch.set_grad_enabled(state["grad"])
    if "anomaly" in changed:
        torch.set_anomaly_enabled(*state["anomaly"])
    if "deterministic" in changed:
        torch.use_deterministic_algorithms(
            state["deterministic"][0], warn_only=state["deterministic"][1]
        )
    if "cudnn" in changed:
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = state["cudnn"]
    if "matmul" in changed:
        torch.set_float32_matmul_precision(state["matmul"])
    for kind, enabled, dtype in changed.get("autocast", ()):
        torch.set_autocast_enabled(kind, enabled)
        torch.set_autocast_dtype(kind, getattr(torch, dtype))


def _read_numpy(np: Any) -> Any:
    printing = {k: v for k, v in np.get_printoptions().items() if isinstance(v, (int, str))}
    return {k: v for k, v in np.geterr().items() if v not in ("call", "log")}, printing


def _write_numpy(np: Any, state: Any) -> None:
    if _read_numpy(np) != state:
        np.seterr(**state[0])
        np.set_printoptions(**state[1], formatter=np.get_printoptions()["formatter"])


def _read_pandas(pd: Any) -> Any:
    # This avoids get_option, which is slow and warns of deprecated options.
    config = pd.options.d
    places = (name.split(".") for name in _PANDAS_OPTIONS)
    return {f"{a}.{b}": config[a][b] for a, b in places if b in config.get(a, ())}


def _write_pandas(pd: Any, state: Any) -> None:
    now = _read_pandas(pd)
    for name in (name for name, value in state.items() if now.get(name, value) != value):
        with quietly():  # The kernel has already shown any warning.
            pd.set_option(name, state[name])


def _read_matplotlib(matplotlib: Any) -> Any:
    skipped = ("backend", "backend_fallback", "interactive")
    return {k: v for k, v in dict.items(matplotlib.rcParams) if k not in skipped}


def _read_jax(jax: Any) -> Any:
    values = jax.config.values.items()
    return {name: v for name, v in values if type(v) in ATOMS or is_a(v, enum.Enum)}


def _write_jax(jax: Any, state: Any) -> None:
    now = jax.config.values
    for name in (name for name, value in state.items() if now.get(name, value) != value):
        jax.config.update(name, state[name])


def _write_locale(locale: Any, state: str) -> None:
    if locale.setlocale(locale.LC_ALL) != state:
        with contextlib.suppress(locale.Error):  # A host of a cluster may not have this locale.
            locale.setlocale(locale.LC_ALL, state)


#: By module: how to read its settings, and how to write them.
LIBRARIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "torch": (_read_torch, _write_torch),
    "numpy": (_read_numpy, _write_numpy),
    "pandas": (_read_pandas, _write_pandas),
    "jax": (_read_jax, _write_jax),
    "sklearn": (lambda m: m.get_config(), lambda m, state: m.set_config(**state)),
    "matplotlib": (_read_matplotlib, lambda m, state: dict.update(m.rcParams, state)),
    # A manager's proxies work only in a process that has its key.
    "multiprocessing.process": (
        lambda m: bytes(m.current_process().authkey),
        lambda m, key: setattr(m.current_process(), "authkey", key),
    ),
    "decimal": (lambda m: m.getcontext().copy(), lambda m, state: m.setcontext(state)),
    "csv": (lambda m: m.field_size_limit(), lambda m, limit: m.field_size_limit(limit)),
    "locale": (lambda m: m.setlocale(m.LC_ALL), _write_locale),
    "sys": (lambda m: m.get_int_max_str_digits(), lambda m, most: m.set_int_max_str_digits(most)),
}


def read(library: str) -> bytes:
    """Return one library's settings, pickled, so that a worker need not import it to get them."""
    return pickle.dumps(LIBRARIES[library][0](sys.modules[library]))


def write(library: str, state: bytes) -> None:
    LIBRARIES[library][1](sys.modules[library], pickle.loads(state))


def read_all() -> dict[str, bytes]:
    states = {}
    for library in LIBRARIES:
        try:
            if library in sys.modules:
                states[library] = read(library)
        except (AttributeError, pickle.PicklingError):
            continue  # Another thread is importing it, or it is a module of the user's.
    return states
