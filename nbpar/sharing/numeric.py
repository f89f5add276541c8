"""This module shares arrays, tensors and frames, by sending them to this same process."""

import importlib.util
import io
import sys
from typing import Any

from nbpar.adapters import torch_internals
from nbpar.errors import warn
from nbpar.transfer.code.variables import by_token
from nbpar.transfer.memory import shared_heap
from nbpar.transfer.objects.type_checks import (
    has_plain_dtype,
    is_array,
    is_arrow,
    is_dense,
    is_frame,
    is_instance,
    is_polars,
    is_tensor,
    is_xarray,
)
from nbpar.transfer.payload import Endpoint, Unpacker, make_heap_payload
from nbpar.transfer.pickler import Pickler
from nbpar.transfer.reducers import gpu_tensors, polars_frames
from nbpar.transfer.reducers.arrays import array_address

_OTHER_DTYPE = "Share its .tolist(), or convert it with .astype()"
_DENSE_PARTS = "Share the dense tensors that it is made of"


def is_numeric(value: object) -> bool:
    checks = is_array, is_tensor, is_frame, is_polars, is_arrow, is_xarray
    return any(check(value) for check in checks) or is_instance(value, "datasets", "Dataset")


def is_gpu_tensor(value: object) -> bool:
    return is_tensor(value) and gpu_tensors.is_on_gpu(value)


def why_unshareable(value: Any) -> str | None:
    """Return why an array or tensor cannot be shared and what to do, or None if it can be."""
    if is_array(value):
        if not has_plain_dtype(value):
            return f"its dtype is {value.dtype}.\n  {_OTHER_DTYPE}"
    elif is_tensor(value):
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(value):
            return "it is not initialized.\n  Run one batch through its module first"
        if not value.is_cpu:
            return f"it is on the device {value.device}.\n  Share its .cpu()"
        if not is_dense(value):
            return f"it is sparse, quantized or nested.\n  {_DENSE_PARTS}"
        if value.grad_fn is not None:
            return "it has a grad_fn.\n  Share its .detach()"
    return None


def needs_no_move(value: Any) -> bool:
    """Return whether an array or tensor is empty, or is in the shared heap already."""
    if is_tensor(value):
        return not value.numel() or shared_heap.holds(value.untyped_storage().data_ptr())
    if is_array(value):
        return not value.nbytes or shared_heap.holds(array_address(value))
    return False


class _LocalPickler(Pickler):
    """This pickles for the same process, so classes and functions keep their identity."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.receiver = Endpoint({})

    def token(self, obj: object) -> Any:
        if str(getattr(obj, "__module__", "")).startswith(("nbpar.", "builtins")):
            return None
        self.receiver.known.append(obj)
        return by_token, (len(self.receiver.known) - 1,)


def shared_copies(values: list[Any], labels: list[str]) -> list[Any]:
    """Return copies of the values in the shared heap. Those that overlap in memory still do."""
    pickler = _LocalPickler()
    pickler.dump([_movable(*pair) for pair in zip(values, labels, strict=True)])
    assert isinstance(pickler.sink, io.BytesIO)
    gpu_tensors.copy_to_host(pickler)  # A frame's objects may hold such tensors.
    stream = pickler.sink.getbuffer()
    payload = make_heap_payload(stream, pickler.views, pickler.buffers, pickler.handles)
    copies: list[Any] = Unpacker(payload, pickler.receiver).load()
    return copies


def _movable(value: Any, label: str) -> Any:
    if is_tensor(value):
        return value.detach().as_subclass(sys.modules["torch"].Tensor)
    if is_xarray(value):
        return value.compute()  # This reads what is still in a file, and leaves the rest as it is.
    if is_polars(value) and polars_frames.is_large(value):
        _warn_of_private_columns(value, label)
    return _with_arrow_text(value, label) if is_frame(value) else value


def _warn_of_private_columns(data: Any, label: str) -> None:
    columns = polars_frames.columns_of(data)
    left = [
        f"{c.name!r} ({c.dtype})" for c in columns if not polars_frames.travels_as_arrow(c.dtype)
    ]
    if not importlib.util.find_spec("pyarrow"):
        warn(f"`{label}` is not shared. Sharing polars data needs pyarrow: pip install pyarrow.")
    elif left:
        warn(
            f"In `{label}`, these columns are not shared, and will be copied into every worker: "
            f"{', '.join(left)}. Cast them to another dtype, or drop them."
        )


def replacement(original: Any, copy: Any) -> Any:
    """Return what to use for ``original``. A tensor stays itself, so its optimizer still has it."""
    if not is_tensor(original):
        return copy
    # A view would keep its base, and so the old memory, alive.
    loose = torch_internals.view_base(original) is not None or original.is_inference()
    if loose and type(original) is type(copy) and not original.requires_grad:
        vars(copy).update(vars(original))
        return copy
    original.data = copy
    return original


def _with_arrow_text(frame: Any, label: str) -> Any:
    """Convert a frame's strings to Arrow's, since Python objects cannot be shared."""
    pd = sys.modules["pandas"]
    left: list[str] = []

    def converted(values: Any, name: str) -> Any:
        if isinstance(values, pd.MultiIndex):
            return values.set_levels([converted(level, name) for level in values.levels])
        if values.dtype != object and getattr(values.dtype, "storage", None) != "python":
            return values
        if pd.api.types.infer_dtype(values) == "string" and importlib.util.find_spec("pyarrow"):
            try:
                return values.astype(_text_dtype(values.dtype, pd))
            except UnicodeError:  # Arrow has no place for a lone surrogate, as in some file names.
                pass
        if len(values):
            left.append(name)
        return values

    if isinstance(frame, pd.Index):
        frame = converted(frame, "its values")
    else:
        frame = frame.copy(deep=False)
        if isinstance(frame, pd.Series):
            frame = converted(frame, "its values")
        else:
            for at, name in enumerate(frame.columns):
                column = frame.iloc[:, at]
                if (new := converted(column, f"column {name!r}")) is not column:
                    frame.isetitem(at, new.array)
        frame.index = converted(frame.index, "the index")
    if left:
        remedy = "Share such values as a list of their own: nbpar.share(column.tolist())."
        if not importlib.util.find_spec("pyarrow"):
            remedy = "Sharing strings needs pyarrow: pip install pyarrow."
        warn(
            f"In `{label}`, the Python objects of {', '.join(left)} are not shared, and will be "
            f"copied into every worker. {remedy}"
        )
    return frame


def _text_dtype(old: Any, pd: Any) -> Any:
    try:
        return pd.StringDtype("pyarrow", na_value=getattr(old, "na_value", float("nan")))
    except TypeError:  # pandas has `na_value` only from version 2.3.
        return pd.StringDtype("pyarrow")
