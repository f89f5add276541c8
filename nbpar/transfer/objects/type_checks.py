"""These functions tell arrays, tensors, frames and code from other values.

None of them imports a library: a value cannot be an instance of a class that is not loaded.
"""

import functools
import sys
from collections.abc import Mapping, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from .lazy import LazyList

#: Values of these types cannot change, and hold no object that can.
ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None), range, type(...)})
#: This bit of `type.__flags__` says that the class was made at run time, and so can be freed.
HEAP_TYPE = 1 << 9
CachedFunction = type(functools.cache(print))

_CODE = type, FunctionType, BuiltinFunctionType, ModuleType, CachedFunction
#: Iterating over these gives the same items as indexing them.
_DATASETS = (
    ("numpy", "ndarray"),
    ("torch", "Tensor"),
    ("torch.utils.data", "Dataset"),
    ("datasets", "Dataset"),
)
#: These only look like datasets. A table's length counts its rows, but an index picks a column.
_NO_DATASETS = (("torch.utils.data", "IterableDataset"), ("pyarrow", "Table", "RecordBatch"))


def loaded_classes(module: str, *names: str) -> tuple[type, ...]:
    """Return the named classes of a library, or none of them if it has not been imported."""
    found: tuple[type, ...] = ()
    if (library := sys.modules.get(module)) is not None:
        for name in names:
            if isinstance(kind := getattr(library, name, None), type):
                found += (kind,)
    return found


def is_instance(value: object, module: str, *names: str) -> bool:
    return isinstance(value, loaded_classes(module, *names))


def is_code(value: object) -> bool:
    """Return whether a value is a class, function or module, as opposed to data."""
    return issubclass(type(value), _CODE)


def is_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray")


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_torch_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame", "Series", "Index")


def is_polars(value: object) -> bool:
    return is_instance(value, "polars", "DataFrame", "Series")


def is_arrow(value: object) -> bool:
    return is_instance(value, "pyarrow", "Table", "RecordBatch", "ChunkedArray", "Array")


def is_xarray(value: object) -> bool:
    return is_instance(value, "xarray", "Dataset", "DataArray", "Variable")


def has_plain_dtype(array: Any) -> bool:
    """Return whether an array's bytes are all of its data, with no pointers among them."""
    return not array.dtype.hasobject and array.dtype.kind in "biufcmMSUV"


def is_dense(tensor: Any) -> bool:
    """Return whether a tensor is neither sparse, quantized nor nested."""
    strided = tensor.layout is sys.modules["torch"].strided
    return strided and not tensor.is_quantized and not tensor.is_nested


def is_dataset(source: Any) -> bool:
    """Return whether ``source`` is read as ``source[i]`` for each ``i`` below its length."""
    kind = type(source)
    if not (hasattr(kind, "__len__") and hasattr(kind, "__getitem__")):
        return False
    if isinstance(source, Mapping) or any(is_instance(source, *where) for where in _NO_DATASETS):
        return False
    known = LazyList, *(k for where in _DATASETS for k in loaded_classes(*where))
    return isinstance(source, known) or getattr(kind, "__iter__", None) in (None, Sequence.__iter__)
