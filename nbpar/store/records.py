"""A record is one value as bytes: a pickle, and then the data of its arrays and tensors.

Stores and shared lists hold records. Their pickles name the functions in `v1`.
"""

import ctypes
import io
import pickle
import struct
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from nbpar.adapters.cloudpickle_internals import is_importable
from nbpar.errors import TransferError
from nbpar.transfer.objects.type_checks import CachedFunction, has_plain_dtype, is_dense
from . import v1

#: A header has the pickle's size and the number of buffers. Each buffer's offset and size follow.
_HEADER = struct.Struct("<QI")
_BUFFER = struct.Struct("<QQ")
#: A record that has buffers must start at a multiple of this, as the buffers do inside it.
ALIGNMENT = 64

#: This one type covers memory of any size, since making a ctypes type for each size is slow.
_Anywhere = ctypes.c_ubyte * (sys.maxsize >> 8)

Finder = Callable[[str, str], Any]


class _Sink(list[bytes]):
    write = list.append


class Encoder:
    """This writes records. ``define`` reduces the classes and functions that no module has."""

    def __init__(self, define: Callable[[Any], Any]) -> None:
        self._sink = _Sink()
        self._buffers: list[pickle.PickleBuffer] = []
        self.pickler = _RecordPickler(self._sink, 5, buffer_callback=self._buffers.append)
        self.pickler.define, self.pickler.keep, self.pickler.last = define, [], None
        self.pickler.importable = set()

    def encode(self, value: object) -> list[Any]:
        """Return the record in pieces that last until the next call. Only buffers make several."""
        pickler, sink, buffers = self.pickler, self._sink, self._buffers
        self.release()
        try:
            pickler.dump(value)
        finally:
            pickler.memo = {}  # `clear_memo` would keep the table at its largest size.
        stream = b"".join(sink)
        header = _HEADER.pack(len(stream), len(buffers))
        if not buffers:
            return [header + stream]
        end = _HEADER.size + _BUFFER.size * len(buffers) + len(stream)
        table, pieces = [], list[Any]()
        for buffer in buffers:
            raw, gap = buffer.raw(), -end % ALIGNMENT
            table.append(_BUFFER.pack(end + gap, len(raw)))
            pieces += bytes(gap), raw
            end += gap + len(raw)
        return [b"".join((header, *table, stream)), *pieces]

    def release(self) -> None:
        """Let go of the last value."""
        self._sink.clear()
        if self.pickler.last is not None:
            self._buffers.clear()
            self.pickler.keep.clear()
            self.pickler.last = None

    def failure(self, error: Exception, what: str, remedy: str) -> TransferError:
        """Return the error that says why `encode` failed."""
        if isinstance(error, TransferError):
            return error
        last = self.pickler.last
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, RecursionError):
            cause = "It is nested too deeply."
        elif last is not None and type(last).__name__ in str(error):
            kind = type(last)
            name = f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")
            cause = f"It holds a {name}, which cannot be pickled."
        return TransferError(f"{what}.\n  {cause}\n  {remedy}")


class _RecordPickler(pickle.Pickler):
    define: Callable[[Any], Any]
    importable: set[int]
    keep: list[Any]
    last: object

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        if isinstance(obj, (type, FunctionType, CachedFunction)):
            if id(obj) in self.importable:
                return NotImplemented
            module = getattr(obj, "__module__", None)
            cached = isinstance(obj, CachedFunction)
            by_name = module != "__main__" if cached else is_importable(obj)
            if module == "builtins" or by_name:
                self.importable.add(id(obj))
                return NotImplemented
            return self.define(obj)
        if np := sys.modules.get("numpy"):
            if type(obj) in (np.ndarray, np.memmap):
                return self._reduce_array(obj, np)
            if isinstance(obj, np.generic) and obj.dtype.kind in "biufcmM":
                return v1.scalar, (obj.tobytes(), obj.dtype.str)
        if (torch := sys.modules.get("torch")) and type(obj) is torch.Tensor:
            return self._reduce_tensor(obj)
        return NotImplemented

    def _reduce_array(self, array: Any, np: Any) -> Any:
        dtype = array.dtype
        if not has_plain_dtype(array) or dtype.isbuiltin == 2:
            return NotImplemented
        try:
            descr = np.lib.format.dtype_to_descr(dtype) if dtype.names else dtype.str
        except ValueError:  # Its fields overlap, or are out of order.
            return NotImplemented
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        self.keep.append(dense := np.asarray(array, order=order))
        data = _out_of_band(dense.__array_interface__["data"][0], dense.nbytes)
        return v1.array, (data, descr, array.shape, order)

    def _reduce_tensor(self, tensor: Any) -> Any:
        if not is_dense(tensor):
            return NotImplemented
        dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        self.keep.append(dense)
        size = dense.numel() * dense.element_size()
        data = _out_of_band(dense.data_ptr(), size)
        leaf = tensor.requires_grad and tensor.grad_fn is None
        return v1.tensor, (data, str(dense.dtype).partition(".")[2], tuple(dense.shape), leaf)


def _out_of_band(address: int, size: int) -> pickle.PickleBuffer | bytes:
    """Wrap memory as a writable buffer, or the reader would make its own buffer read-only."""
    if not size:
        return b""
    return pickle.PickleBuffer(memoryview(_Anywhere.from_address(address)).cast("B")[:size])


class _RecordUnpickler(pickle.Unpickler):
    finder: Finder

    def find_class(self, module: str, name: str) -> Any:
        found = self.finder(module, name)
        return super().find_class(module, name) if found is None else found


def has_buffers(record: memoryview) -> bool:
    return bool(_HEADER.unpack_from(record)[1])


def decode(record: memoryview, finder: Finder | None) -> Any:
    """Return a record's value, whose arrays and tensors are views of ``record``."""
    size, count = _HEADER.unpack_from(record)
    start = _HEADER.size + _BUFFER.size * count
    buffers = None
    if count:
        places = _BUFFER.iter_unpack(record[_HEADER.size : start])
        buffers = [record[offset : offset + length] for offset, length in places]
    if finder is None:
        return pickle.loads(record[start : start + size], buffers=buffers)
    unpickler = _RecordUnpickler(io.BytesIO(record[start : start + size]), buffers=buffers)
    unpickler.finder = finder
    return unpickler.load()
