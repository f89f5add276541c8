"""These reducers send numpy arrays as views of regions, and memory-mapped files as paths."""

import ctypes
import mmap
import os
import sys
import weakref
from typing import Any

from nbpar.adapters.numpy_internals import reduce_masked, root_of
from nbpar.system.pages import maps_file
from nbpar.transfer.memory.views import NUMPY, SMALL, View, bounds
from nbpar.transfer.objects import numpy_nan
from nbpar.transfer.objects.type_checks import has_plain_dtype
from nbpar.transfer.payload import current_unpacker
from .base import BasePickler

# Each open map holds a descriptor, so all the arriving views of a file share one.
_open_files: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()


def array_address(array: Any) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _view(array: Any) -> View:
    root = owner = root_of(array)
    first = array_address(array)
    torch = sys.modules.get("torch")
    if torch and isinstance(root.base, torch.Tensor):
        # Each tensor.numpy() makes a new root; the storage is what lasts.
        owner = root.base.untyped_storage()
        low, high = owner.data_ptr(), owner.data_ptr() + owner.nbytes()
    else:
        start = first if root is array else array_address(root)
        low, high = bounds(start, root.itemsize, root.shape, root.strides)
    layout = array.itemsize, array.shape, array.strides
    return View(NUMPY, array, owner, low, high - low, first, *layout, _gather)


def _gather(view: View) -> View:
    return _view(sys.modules["numpy"].array(view.keep, order="C", subok=False))


def reduce_array(pickler: BasePickler, array: Any) -> Any:
    np = sys.modules["numpy"]
    kind = type(array)
    if kind is np.ndarray and array.dtype == object:
        make, args, (*layout_state, values) = array.__reduce__()
        return make, args, (*layout_state, numpy_nan.marked(values))
    if not has_plain_dtype(array):
        return NotImplemented
    if not array.nbytes:  # numpy's own pickle would change the byte order.
        return (np.empty, (array.shape, array.dtype)) if kind is np.ndarray else NotImplemented
    layout = array.dtype, array.shape, array.strides, array.flags.writeable
    if array.base is not None and (file := mapped_file(array, np)):
        return _rebuild_file_view, (*file, kind is np.memmap, *layout)
    if array.base is not None and kind is np.ndarray:
        source = root_of(array).base
        source = getattr(source, "obj", source)
        # A multiprocessing Array is there to be written to, so a view of one must stay a view.
        in_mp_array = isinstance(source, ctypes.Array) and hasattr(source, "_wrapper")
        if in_mp_array and pickler.sends_process_objects:
            return _rebuild_over, (source, array_address(array) - ctypes.addressof(source), *layout)
        mapped = isinstance(source, mmap.mmap) and not isinstance(root_of(array), np.memmap)
        if mapped and array.flags.writeable:
            text = "is a view of shared or mapped memory, but arrives as a copy. Use nbpar.share"
            pickler.caution(text)
    if kind in (np.ndarray, np.memmap):
        return _rebuild, (pickler.add_view(_view(array)), *layout)
    plain = np.ndarray.view(array, np.ndarray)
    if kind.__name__ == "MaskedArray" and kind.__module__.startswith("numpy"):
        return reduce_masked(array, plain)
    if kind.__reduce__ is np.ndarray.__reduce__ and kind.__reduce_ex__ is np.ndarray.__reduce_ex__:
        return _rebuild_subclass, (plain, kind, getattr(array, "__dict__", {}))
    return NotImplemented


def reduce_for_changes(pickler: BasePickler, array: Any) -> Any:
    """Reduce an array for a comparison. The stride of an axis of length 1 has no meaning there."""
    usual = reduce_array(pickler, array)
    if usual is NotImplemented or usual[0] is not _rebuild or 1 not in array.shape:
        return usual
    view, dtype, shape, strides, writeable = usual[1]
    strides = tuple(stride * (length > 1) for length, stride in zip(shape, strides, strict=True))
    return _rebuild, (view, dtype, shape, strides, writeable)


def _rebuild(view: int, dtype: Any, shape: Any, strides: Any, writeable: bool) -> Any:
    import numpy as np

    position, row, memory = current_unpacker.get().locate(view)
    strides = None if position.gathered else strides
    if dtype.kind in "biufc" and dtype.isnative and dtype.metadata is None and not dtype.fields:
        dtype = np.dtype(dtype.char)  # With a copy of it, `np.asarray(a, float)` would not be `a`.
    array = np.ndarray(shape, dtype, memory, position.offset, strides)
    if row.views == 1 and len(memory) <= SMALL and array.flags.c_contiguous:
        owning = array.copy()
        array = owning if owning.strides == array.strides and not dtype.fields else array
    if not writeable:
        array.flags.writeable = False
    return array


def _rebuild_over(source: Any, offset: int, *layout: Any) -> Any:
    import numpy as np

    dtype, shape, strides, writeable = layout
    array = np.ndarray(shape, dtype, source, offset, strides)
    array.flags.writeable = writeable
    return array


def _rebuild_subclass(plain: Any, kind: type, attributes: dict[str, Any]) -> Any:
    array = plain.view(kind)
    if attributes:
        vars(array).update(attributes)
    return array


def mapped_file(array: Any, np: Any) -> tuple[Any, int] | None:
    """Return the file and offset of a view of an ``np.memmap``, if the file holds what it shows."""
    root = root_of(array)
    if not (isinstance(root, np.memmap) and isinstance(root.base, mmap.mmap) and root.filename):
        return None
    # In mode "c" the changes are in this process alone.
    if root.mode == "c" or not maps_file(array_address(root), path := os.fspath(root.filename)):
        return None
    file = path, "r" if root.mode == "r" else "r+", root.offset, root.nbytes, os.stat(path).st_ino
    return file, array_address(array) - array_address(root)


def _rebuild_file_view(file: Any, offset: int, as_memmap: bool, *layout: Any) -> Any:
    import numpy as np

    path, mode, start, size, _ = file
    dtype, shape, strides, writeable = layout
    if (root := _open_files.get(file)) is None:
        root = _open_files[file] = np.memmap(path, np.uint8, mode, start, (size,))
    kind = np.memmap if as_memmap else np.ndarray
    array = np.ndarray.__new__(kind, shape, dtype, root, offset, strides)
    if as_memmap:
        vars(array).update(vars(root))
    if not writeable:
        array.flags.writeable = False
    return array
