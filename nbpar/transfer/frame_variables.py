"""This module sends the variables of a failed call's frames, so that `%debug` can show them.

They are pickled at the moment of the failure, because a later item may change them. Each value has a
pickle of its own, so one that cannot be rebuilt spoils no other. A value that is large or unsafe to
copy arrives as an `Unsent`, which describes it and has those of its attributes that are neither.

Looking at a failure must not cause another. So none of the user's own pickling methods is called,
nor any `__repr__`. An object with a finalizer is never copied, since the copy's end could delete a
file. And a value whose library the kernel has not imported is only described.
"""

import contextlib
import inspect
import io
import keyword
import math
import sys
import time
import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

from nbpar import units
from .code.code_names import PACKAGE_FOLDER, is_users_file
from .objects.type_checks import ATOMS, is_code, is_instance
from .packing import payload_of
from .payload import Payload, Unpacker, current_unpacker
from .pickler import Pickler
from .reducers.base import Reducer
from .reducers.tracebacks import FrameVariables

#: These are the most bytes of one value, of one error, and of all that one worker sends in a run.
VALUE_BYTES, _ERROR_BYTES, _RUN_BYTES = 64 << 10, 1 << 20, 8 << 20
#: These are the seconds after which no further value is tried, for one error and in a run.
_ERROR_SECONDS, _RUN_SECONDS = 0.5, 2.0
_MOST_FRAMES, _MOST_NAMES = 100, 100
_PICKLING_METHODS = "__reduce_ex__", "__reduce__", "__getstate__", "__setstate__", "__getattr__"
_SIZED = list, tuple, dict, set, frozenset, str, bytes, bytearray
_ARRAY_PACKAGES = {"numpy", "torch", "pandas", "polars", "pyarrow", "xarray", "scipy"}
_REMEDY = "To have all of it, run the item again with %nbpar debug."


class Unsent:
    """This stands for a worker's value that was not copied to the notebook."""

    def __init__(self, description: str, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _nbpar_description=description)

    def __repr__(self) -> str:
        return f"<{vars(self)['_nbpar_description']}, left in the worker>"

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> int:
        if (length := vars(self).get("_nbpar_length")) is None:
            raise TypeError(f"{self!r} has no length here. {_REMEDY}")
        return int(length)

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(f"{self!r} cannot be looked into. {_REMEDY}")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`{name}` was left in the worker. {_REMEDY}")


class _Packed(NamedTuple):
    """This is a value on its way. If it has no pickle, it may have attributes."""

    description: str
    pickle: tuple[Any, Any] | None = None
    packages: frozenset[str] = frozenset()
    attributes: dict[str, Any] | None = None

    def __reduce__(self) -> Any:
        return _unpack, tuple(self)


def _unpack(description: str, pickle: Any, packages: frozenset[str], attributes: Any) -> Any:
    if pickle and packages <= sys.modules.keys():
        with contextlib.suppress(Exception):
            return Unpacker(Payload(*pickle), current_unpacker.get().receiver).load()
    return Unsent(description, attributes or {})


def _package_of(obj: Any) -> str:
    name = obj.__name__ if type(obj) is ModuleType else obj.__module__
    return str(name or "builtins").partition(".")[0]


def _shape_of(value: Any) -> tuple[int, ...] | None:
    if _package_of(type(value)) in _ARRAY_PACKAGES and hasattr(type(value), "shape"):
        with contextlib.suppress(Exception):
            return tuple(map(int, value.shape))
    return None


def _describe(value: Any) -> str:
    kind = type(value)
    if (shape := _shape_of(value)) is not None:
        dtype = f" and type {value.dtype}" if hasattr(kind, "dtype") else ""
        return f"{kind.__name__} of shape {shape}{dtype}"
    if kind in (str, bytes):
        return f"{kind.__name__} of length {len(value):,} that starts with {value[:40]!r}"
    if base := next((base for base in _SIZED if issubclass(kind, base)), None):
        return f"{kind.__name__} of {units.count(base.__len__(value), 'item')}"
    return f"module {value.__name__}" if kind is ModuleType else kind.__name__


def _sizes_of(value: Any) -> dict[str, Any]:
    """Return the attributes for an `Unsent` that say how large a container or an array is."""
    if shape := _shape_of(value):
        sizes = {"shape": shape, "ndim": len(shape), "_nbpar_length": shape[0]}
        if is_instance(value, "pandas", "DataFrame") and shape[-1] <= _MOST_NAMES * 10:
            sizes["columns"] = [c if type(c) in ATOMS else repr(c)[:80] for c in value.columns]
        return sizes
    return {"_nbpar_length": len(value)} if type(value) in _SIZED else {}


def _is_safe_to_copy(kind: type) -> bool:
    members = [vars(base) for base in kind.__mro__]
    if any("__del__" in each for each in members):
        return False
    methods = (each.get(name) for each in members for name in _PICKLING_METHODS)
    return not any(
        type(m) is FunctionType and is_users_file(m.__code__.co_filename) for m in methods
    )


class _LimitedSink(io.BytesIO):
    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > VALUE_BYTES:
            raise OverflowError
        return super().write(data)


class _CarefulPickler(Pickler):
    """This gives up at the first object that is large or unsafe to copy."""

    def __init__(self, tokens: dict[int, int]) -> None:
        super().__init__(_LimitedSink(), tokens)
        self.packages: set[str] = set()

    def choose(self, kind: type) -> Reducer:
        if not _is_safe_to_copy(kind):
            raise OverflowError
        return super().choose(kind)

    def reducer_override(self, obj: Any) -> Any:
        if math.prod(_shape_of(obj) or ()) > VALUE_BYTES:
            raise OverflowError
        if is_code(obj) and not (package := _package_of(obj)).startswith("nbpar"):
            self.packages.add(package)
        elif not is_code(obj):
            self.packages.add(_package_of(type(obj)))
        return super().reducer_override(obj)


def _frames_of(error: BaseException) -> Iterator[FrameType]:
    """Yield the frames of an error and of its causes, the innermost first."""
    chain: list[BaseException] = [error]
    for each in chain:
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        yield from (
            f for f in reversed(frames) if not f.f_code.co_filename.startswith(PACKAGE_FOLDER)
        )
        links = {id(link): link for link in (each.__cause__, each.__context__)}.values()
        chain += [link for link in links if link is not None and not any(link is e for e in chain)]


def _shown(variables: dict[str, Any]) -> dict[str, Any]:
    names = [n for n in variables if n.isidentifier() and not keyword.iskeyword(n)]
    shown = [name for name in names if not name.startswith(("__", "_nbpar_"))]
    return {name: variables[name] for name in shown[:_MOST_NAMES]}


def _locals_and_globals(frame: FrameType) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a frame's own variables, and the notebook's data that it reads, as this worker has it."""
    code, own, scope = frame.f_code, dict(frame.f_locals), frame.f_globals
    if not code.co_flags & inspect.CO_NEWLOCALS:  # This is a cell's or a module's top level.
        own, names = {}, sorted(scope, key=lambda name: name not in code.co_names)
    elif scope.get("__name__") == "__main__" and code.co_name != "<module>":
        names = [name for name in code.co_names if name in scope and name not in own]
    else:  # This includes a loop's body, whose variables the loop itself brings back.
        names = []
    return _shown(own), _shown({name: scope[name] for name in names if not is_code(scope[name])})


class FailedFrames:
    """This holds the variables of the frames that have failed in a worker's current chunk."""

    def __init__(self, tokens: dict[int, int], received: list[tuple[Any, str, Any]]) -> None:
        """``received`` has the home, name and value of each variable that the kernel has sent."""
        self._tokens, self._received = tokens, received
        self.variables: dict[FrameType, FrameVariables] = {}
        self._run_bytes, self._run_seconds = _RUN_BYTES, _RUN_SECONDS
        self._bytes, self._deadline = 0, 0.0
        self._packed: dict[int, tuple[Any, _Packed]] = {}

    def add(self, error: BaseException) -> None:
        """Pickle the variables of an error's frames as they are now, while the budgets last."""
        if self._run_bytes <= 0 or self._run_seconds <= 0:
            return
        began = time.perf_counter()
        self._bytes, self._deadline = _ERROR_BYTES, began + _ERROR_SECONDS
        with contextlib.suppress(Exception):
            frames = [frame for frame in _frames_of(error) if frame not in self.variables]
            frames.sort(key=lambda frame: not is_users_file(frame.f_code.co_filename))
            for frame in dict.fromkeys(frames[:_MOST_FRAMES]):
                self.variables[frame] = self._pack_frame(frame)
        self._packed.clear()
        self._run_bytes -= max(VALUE_BYTES, _ERROR_BYTES - self._bytes)
        self._run_seconds -= time.perf_counter() - began

    def _pack_frame(self, frame: FrameType) -> FrameVariables:
        code, (own, shared) = frame.f_code, _locals_and_globals(frame)
        values = {name: self._pack(value, depth=1) for name, value in (own | shared).items()}
        # The notebook's own large object tells more than a description of the copy that it sent.
        for home, name, value in self._received:
            is_as_sent = home is frame.f_globals and name in shared and shared[name] is value
            if is_as_sent and type(packed := values.get(name)) is _Packed and not packed.pickle:
                del values[name]
        arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        return FrameVariables([name for name in arguments if name in own], values)

    def _pack(self, value: Any, depth: int) -> Any:
        if type(value) in ATOMS and (size := sys.getsizeof(value)) < 200:
            self._bytes -= size
            return value
        if id(value) not in self._packed:
            self._packed[id(value)] = value, self._pickled(value) or self._described(value, depth)
        return self._packed[id(value)][1]

    def _has_budget(self) -> bool:
        return self._bytes > 0 and time.perf_counter() < self._deadline

    def _pickled(self, value: Any) -> _Packed | None:
        if not self._has_budget() or (type(value) in _SIZED and len(value) > VALUE_BYTES):
            return None
        pickler = _CarefulPickler(self._tokens)
        if not pickler.survey(value) or sum(view.nbytes for view in pickler.views) > VALUE_BYTES:
            return None
        with contextlib.suppress(Exception):
            payload = payload_of(pickler, None, "", math.inf)[0]
            if not (payload.handles or payload.gpu_bytes or payload.nbytes > 4 * VALUE_BYTES):
                self._bytes -= payload.nbytes
                pickle = payload.stream, payload.table
                return _Packed(_describe(value), pickle, frozenset(pickler.packages))
        return None

    def _described(self, value: Any, depth: int) -> _Packed:
        description, attributes = type(value).__name__, {}
        with contextlib.suppress(Exception):
            description, attributes = _describe(value), _sizes_of(value)
            if depth and self._has_budget() and not is_code(value):
                own = list(object.__getattribute__(value, "__dict__").items())[:_MOST_NAMES]
                attributes |= {name: self._pack(part, 0) for name, part in own if name[:1] != "_"}
        return _Packed(description, attributes=attributes)
