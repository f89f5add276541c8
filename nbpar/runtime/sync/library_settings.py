"""This module lists the library settings that follow the notebook into its workers."""

import pickle
import sys
import warnings
from collections.abc import Callable
from typing import Any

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
        "deterministic": (
            torch.are_deterministic_algorithms_enabled(),
            torch.is_deterministic_algorithms_warn_only_enabled(),
        ),
        "cudnn": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
    }
    try:
        state["matmul"] = torch.get_float32_matmul_precision()
        state["autocast"] = [
            (kind, torch.is_autocast_enabled(kind), str(torch.get_autocast_dtype(kind))[6:])
            for kind in ("cpu", "cuda")
        ]
    except (RuntimeError, TypeError, AttributeError):
        pass  # This is torch before 2.4, or the precision was set for each backend.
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
    np.seterr(**state[0])
    np.set_printoptions(**state[1])


def _read_pandas(pd: Any) -> Any:
    # This avoids get_option, which is slow and warns of deprecated options.
    config = pd.options.d
    places = (name.split(".") for name in _PANDAS_OPTIONS)
    return {f"{a}.{b}": config[a][b] for a, b in places if b in config.get(a, ())}


def _write_pandas(pd: Any, state: Any) -> None:
    now = _read_pandas(pd)
    for name in (name for name, value in state.items() if now.get(name, value) != value):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # The kernel has already shown any warning.
            pd.set_option(name, state[name])


def _read_matplotlib(matplotlib: Any) -> Any:
    skipped = ("backend", "backend_fallback", "interactive")
    return {k: v for k, v in dict.items(matplotlib.rcParams) if k not in skipped}


#: By module: how to read its settings, and how to write them.
LIBRARIES: dict[str, tuple[Callable[[Any], Any], Callable[[Any, Any], object]]] = {
    "torch": (_read_torch, _write_torch),
    "numpy": (_read_numpy, _write_numpy),
    "pandas": (_read_pandas, _write_pandas),
    "sklearn": (lambda m: m.get_config(), lambda m, state: m.set_config(**state)),
    "matplotlib": (_read_matplotlib, lambda m, state: dict.update(m.rcParams, state)),
    # A manager's proxies work only in a process that has its key.
    "multiprocessing.process": (
        lambda m: bytes(m.current_process().authkey),
        lambda m, key: setattr(m.current_process(), "authkey", key),
    ),
    "decimal": (lambda m: m.getcontext().copy(), lambda m, state: m.setcontext(state)),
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
