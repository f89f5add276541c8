"""This module makes the digests of scheme 1, which are the same in every kernel.

A pickle's bytes are not: they hold the cell's file name, line numbers, the order of sets, and which
equal strings happen to be one object. Old stores keep these digests, so none of them may ever
change. They take some different things for the same, and `digests` adds what tells those apart.
"""

import dis
import enum
import functools
import hashlib
import itertools
import marshal
import os
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbpar.adapters.cloudpickle_internals import is_importable
from nbpar.runtime.handles import PerWorker
from nbpar.system.address import borrow
from nbpar.transfer.code.code_names import is_users_module, names_in, users_file
from nbpar.transfer.objects import type_checks
from nbpar.transfer.objects.lazy import LazyDict, LazyList
from nbpar.transfer.objects.members import closure_of
from nbpar.transfer.reducers import arrays, rng, stdlib
from . import index
from .results import Results

#: These flags mark ``*args``, ``**kwargs``, generators and coroutines.
_CODE_FLAGS = 0x4 | 0x8 | 0x20 | 0x80 | 0x200
#: Values of these types are digested as `marshal` writes them. Stored digests depend on the set.
MARSHALLED = frozenset({int, float, complex, bool, str, bytes, type(None)})
_BLOCK, _SLICE = 1024, 16 << 20


def flat(value: Any) -> bytes:
    return marshal.dumps(value, 2)  # Later versions mark which objects are shared.


def joined(*parts: bytes | str) -> bytes:
    return hashlib.sha256(flat(parts)).digest()


def _reduce(value: Any) -> Any:
    """Return the parts that pickle would save, or None if the value cannot be pickled."""
    reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
    try:
        return reducer(value) if reducer else value.__reduce_ex__(4)
    except RecursionError:
        raise
    except Exception:
        return None


def state_in(reduction: tuple[Any, ...]) -> list[Any]:
    """Return the arguments, state and entries from which pickle would rebuild an object."""
    _, args, *rest = reduction
    rest = [list(part) if isinstance(part, Iterator) else part for part in rest[:3]]
    while rest and rest[-1] is None:
        rest.pop()
    return [args, *rest]


class FirstDigester:
    """This makes digests. With ``split``, each global gets one in `parts`, to name a change."""

    def __init__(self, *, split: bool) -> None:
        self.parts: dict[str, bytes] = {}
        self._split = split
        self._open: dict[int, int] = {}
        #: These hold digests by id. The object is kept too, so that its id is not used again.
        self._code: dict[int, tuple[Any, bytes]] = {}
        self._data: dict[int, tuple[Any, bytes]] = {}

    def key(self, item: Any) -> bytes:
        """Return an item's key. An iterator may refill one object, so no data is remembered."""
        if type(item) in MARSHALLED:
            return hashlib.sha256(marshal.dumps(item, 2)).digest()[:8]
        try:
            return self.digest(item)[:8]
        finally:
            self._data.clear()

    def digest(self, value: Any) -> bytes:
        kind, ident = type(value), id(value)
        if kind in MARSHALLED:
            return hashlib.sha256(flat(value)).digest()
        if known := self._code.get(ident) or self._data.get(ident):
            return known[1]
        if ident in self._open:
            return joined("cycle", str(len(self._open) - self._open[ident]))
        self._open[ident] = len(self._open)
        try:
            found = self._describe(value)
        finally:
            del self._open[ident]
        if type_checks.is_code(value):
            self._code[ident] = value, found
        elif kind not in (list, tuple, dict) or len(value) > 16:
            self._data[ident] = value, found
        return found

    def _describe(self, value: Any) -> bytes:
        kind = type(value)
        if kind in (list, tuple):
            return self._sequence(kind.__name__, value)
        if issubclass(kind, LazyList) and kind is not Results:
            return self._sequence("list", value, fleeting=True)
        if (lazy := issubclass(kind, LazyDict)) or kind is dict:
            keys = self._sequence("keys", value, fleeting=lazy)
            return joined(keys, self._sequence("dict", value.values(), fleeting=lazy))
        if issubclass(kind, (set, frozenset)):
            return joined("set", *sorted(map(self.digest, value)))
        if kind is PerWorker:
            return self._all("per_worker", value._nbpar_factory)
        if kind is Results:
            sizes, places = value._table[1 :: index.WIDTH], value._table[2 :: index.WIDTH]
            rows = (sizes[r] << 32 | places[r] % 2**32 for r in value._rows)
            return self._sequence("results", rows)
        if kind is FunctionType:
            return self._function(value)
        if kind is CodeType:
            return self._instructions(value)
        if kind is type_checks.CachedFunction:
            return self.digest(value.__wrapped__)
        if kind is functools.cached_property:
            return self._all("cached_property", value.func)  # Its lock is left out.
        if issubclass(kind, type):
            return self._class(value)
        if issubclass(kind, ModuleType):
            return joined("module", value.__name__)
        if self._split and rng.is_generator(kind):
            return joined("generator")  # Workers reseed it, so its state decides nothing.
        if type_checks.is_array(value):
            return self._array(value)
        if type_checks.is_tensor(value):
            return self._tensor(value)
        if type_checks.is_frame(value):
            return self._frame(value)
        return self._reduction(value, _reduce(value))

    def _all(self, name: str, *values: Any) -> bytes:
        return joined(name, *map(self.digest, values))

    def _sequence(self, name: str, values: Iterable[Any], *, fleeting: bool = False) -> bytes:
        """Digest values in order. ``fleeting`` ones are made on reading, and must not pile up."""
        digest, source, outer = hashlib.sha256(name.encode()), iter(values), self._data
        while True:
            block = []
            for value in itertools.islice(source, _BLOCK):
                if type(value) not in MARSHALLED:
                    if fleeting:
                        self._data = {}
                    value = (self.digest(value),)
                block.append(value)
            digest.update(flat(block))
            if len(block) < _BLOCK:
                self._data = outer
                return digest.digest()

    def _reduction(self, value: Any, reduction: Any) -> bytes:
        kind = type(value)
        if reduction is None:
            # It is a lock or an open file, say. Sending it to a worker raises a clearer error.
            return self._all("opaque", kind)
        if isinstance(reduction, str):
            return joined("name", reduction)
        return self._all("object", kind, *state_in(reduction))

    def _instructions(self, code: CodeType) -> bytes:
        """Digest instructions. In raw bytecode, adding a docstring would renumber the constants."""
        steps = [
            (s.opname, code.co_consts[s.arg or 0] if s.opcode in dis.hasconst else s.argval)
            for s in dis.get_instructions(code)
            if s.opname not in ("NOP", "EXTENDED_ARG")
        ]
        counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
        handlers = getattr(code, "co_exceptiontable", b"")
        flags = code.co_flags & _CODE_FLAGS
        return self._all("code", steps, counts, code.co_varnames, flags, handlers)

    def _function(self, function: FunctionType) -> bytes:
        scope = function.__globals__
        if stdlib.is_dispatcher(function):
            return self._all("dispatcher", dict(vars(function)["registry"]))
        users = is_users_module(scope.get("__name__"))
        if not is_users_module(function.__module__) and is_importable(function):
            return joined("function", str(function.__module__), function.__qualname__)
        names = names_in(function.__code__)
        cells = list(map(closure_of(function).get, function.__code__.co_freevars))
        used = []
        if users:
            reads = [name for name in (*names.reads, *names.quoted) if name in scope]
            reads = sorted({name for name in reads if not name.startswith("__")})
            used = [self._global(scope, name) for name in reads]
            imported = [sys.modules.get(name) for name in sorted(names.mentioned)]
            seen: set[int] = set()
            for value in (*(scope[name] for name in reads), *cells, *imported):
                used += self._attributes(value, names.mentioned, seen)
        # A library's wrapper counts by name, so that upgrading the library changes nothing.
        code = function.__code__ if users else function.__code__.co_name
        defaults = function.__defaults__, function.__kwdefaults__
        return joined(self._all("function", code, cells, defaults, vars(function)), *used)

    def _global(self, scope: dict[str, Any], name: str) -> bytes:
        if not self._split:
            return self._all(name, scope[name])
        module = scope.get("__name__")
        label = f"`{name}`" if module == "__main__" else f"`{module}.{name}`"
        if label not in self.parts:
            self.parts[label] = b""
            outer, self._open = self._open, {}
            try:
                self.parts[label] = self.digest(scope[name])
            finally:
                self._open = outer
        return joined(label)

    def _attributes(self, module: Any, mentioned: frozenset[str], seen: set[int]) -> list[bytes]:
        """Digest what the code may read of one of the user's modules, as in ``config.LR``."""
        if id(module) in seen or not users_file(module):
            return []
        seen.add(id(module))
        found = []
        for name in sorted(mentioned & vars(module).keys()):
            if not name.startswith("__"):
                found.append(self._global(vars(module), name))
                found += self._attributes(vars(module)[name], mentioned, seen)
        return found

    def _class(self, kind: type) -> bytes:
        if not is_users_module(kind.__module__) and "<locals>" not in kind.__qualname__:
            # Only the package counts, since libraries move their classes between private modules.
            return joined("class", str(kind.__module__).partition(".")[0], kind.__qualname__)
        return self._all("class", kind.__name__, kind.__bases__, self._members(kind))

    def _members(self, kind: type) -> dict[str, Any]:
        members = {
            name: member
            for name, member in sorted(vars(kind).items())
            if not (name[0] == name[-1] == "_" or name == "_abc_impl")
            or isinstance(member, (FunctionType, staticmethod, classmethod))
        }
        members.pop("__annotate_func__", None)
        if issubclass(kind, enum.Enum):
            members |= {name: member.value for name, member in kind.__members__.items()}
        return members

    def _array(self, array: Any) -> bytes:
        np = sys.modules["numpy"]
        layout = str(array.dtype), array.shape
        if isinstance(array, np.ma.MaskedArray):
            return self._all("masked", array.data, np.ma.getmaskarray(array))
        if not type_checks.has_plain_dtype(array):
            return joined(self._all("objects", *layout), self._sequence("list", array.flat))
        if array.base is not None and (mapped := arrays.mapped_file(array, np)):
            (path, mode, start, _, _), offset = mapped
            written = os.stat(path).st_mtime_ns if mode == "r" else None
            return self._all("file", path, start + offset, array.strides, written, *layout)
        if array.dtype.names:  # The padding between fields holds anything.
            return self._all("fields", *layout, *(array[name] for name in array.dtype.names))
        digest = hashlib.sha256()
        plain = np.atleast_1d(np.asarray(array))
        rows = max(1, _SLICE * len(plain) // max(1, plain.nbytes))
        for start in range(0, len(plain) if plain.nbytes else 0, rows):
            digest.update(np.ascontiguousarray(plain[start : start + rows]).ravel().view(np.uint8))
        extras = getattr(array, "__dict__", None) if not isinstance(array, np.memmap) else None
        return self._all("array", *layout, digest.digest(), extras or None)

    def _tensor(self, tensor: Any) -> bytes:
        torch = sys.modules["torch"]
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return joined("tensor with no data")
        tensor = tensor.detach()
        if tensor.is_nested:
            return self._all("nested", *tensor.unbind())
        if tensor.is_quantized:
            return self._all("quantized", tensor.dequantize())
        if tensor.layout is not torch.strided:
            sparse = tensor.to_sparse().coalesce()
            return self._all("sparse", tuple(tensor.shape), sparse.indices(), sparse.values())
        dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        size, digest = dense.numel() * dense.element_size(), hashlib.sha256()
        for at in range(0, size, _SLICE):
            digest.update(borrow(dense.data_ptr() + at, min(_SLICE, size - at)))
        return self._all("tensor", str(dense.dtype), tuple(dense.shape), digest.digest())

    def _frame(self, frame: Any) -> bytes:
        """Digest a frame by column, since its blocks of columns depend on its history."""
        pd = sys.modules["pandas"]
        if isinstance(frame, pd.DataFrame):
            columns = [self._column(frame.iloc[:, at]) for at in range(frame.shape[1])]
            return joined(self._all("frame", frame.columns, frame.index), *columns)
        if isinstance(frame, pd.Series):
            return joined(self._all("series", frame.name, frame.index), self._column(frame))
        return joined(self._all("index", list(frame.names)), self._column(frame))

    def _column(self, column: Any) -> bytes:
        dtype = column.dtype
        if hasattr(dtype, "categories"):
            return self._all("categories", dtype.categories, dtype.ordered, column.array.codes)
        if hasattr(dtype, "tz"):
            values = column.to_numpy(f"datetime64[{dtype.unit}]")
        else:  # With a missing value, pandas would round a column of integers to floats.
            values = column.to_numpy(None if hasattr(dtype, "char") else object)
        return joined(str(getattr(dtype, "tz", "")), self._array(values))
