"""The one pickler. It picks a reducer for each type and keeps the books on what it met."""

from __future__ import annotations

import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any, Protocol

import cloudpickle

from nbpar import system
from nbpar.system.address import address_of

from .code import definitions
from .code.code_names import names_in
from .code.variables import Variable, bind, known, nothing, same
from .memory import shared_heap
from .memory.views import FOREIGN, SMALL, View
from .reducers import arrays, dataframes, exceptions, remote, rng, stdlib, tensors

Reducer = Callable[[Any, Any], Any]

_HEAP_TYPE = 1 << 9


class Sink(Protocol):
    def write(self, data: Any, /) -> object: ...
    def tell(self) -> int: ...


class Discard:
    """A sink that only counts."""

    def __init__(self) -> None:
        self.size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes

    def tell(self) -> int:
        return self.size


class _EndOfVariable:
    pass


class Pickler(pickle.Pickler):
    """Sends each function with its own copy of its globals. Subclasses know better."""

    #: Whether `multiprocessing`'s shared objects can be sent.
    departs = False
    #: Whether the receiver is on another machine.
    remote = False

    def __init__(self, sink: Sink, tokens: dict[int, int] | None = None) -> None:
        self.dispatch_table = {}  # `choose` consults the tables once a type
        self.views: list[View] = []
        self.buffers: list[int] = []
        super().__init__(sink, 5, buffer_callback=self._add_buffer)
        self.sink = sink
        #: By id, the definitions that both sides have.
        self.tokens = tokens or {}
        self.defined: list[Any] = []
        self.handles: list[system.Handle] = []
        self.keep: list[object] = []
        self.notes: dict[object, Any] = {}
        self.generators: list[tuple[str, Any]] = []
        self.cautions: dict[tuple[str, str], None] = {}
        self.anchor: tuple[object, int] | None = None
        #: The variables being pickled, outermost first; those done; and those left out.
        self.open: list[Variable] = []
        self.bound: dict[tuple[int, str], Variable] = {}
        self.skipped: set[tuple[int, str]] = set()
        self.label = ""
        #: Pickled bytes by label, to the nearest 64 KiB frame.
        self.sizes: Counter[str] = Counter()
        self.last: object = None
        self.trying: set[int] = set()
        self._counted = 0
        self._reducers: dict[int, Reducer] = {}

    def release(self) -> None:
        """The callback makes a cycle, which would hold the user's data until a collection."""
        pickle.Pickler.__init__(self, Discard(), 5)

    def survey(self, value: object) -> bool:
        """Pickle a value only for what the books then say. Returns whether it could be."""
        try:
            self.dump(value)
        except Exception:
            return False
        finally:
            self.release()
        return True

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        reducer = self._reducers.get(id(type(obj)))
        if reducer is None:
            reducer = self.choose(kind := type(obj))
            reducer = remote.guarded(reducer, kind) if self.remote else reducer
            self._reducers[id(kind)] = reducer
        return reducer(self, obj)

    def choose(self, kind: type) -> Reducer:
        cls = type(self)
        own: dict[type, Reducer] = {
            Variable: cls._reduce_variable,
            _EndOfVariable: cls._end_variable,
            FunctionType: cls.reduce_function,
            object: cls._reduce_sentinel,
        }
        if issubclass(kind, type):
            return cls.reduce_class
        if reducer := own.get(kind) or stdlib.REDUCERS.get(kind):
            return reducer
        if issubclass(kind, ModuleType):
            return cls.reduce_module
        if issubclass(kind, BaseException):
            return exceptions.reduce_exception
        if issubclass(kind, io.TextIOBase):
            return stdlib.reduce_stream
        if rng.is_generator(kind):
            return rng.reduce_generator
        for module, name, reducer in _LIBRARY_REDUCERS:
            base = getattr(sys.modules.get(module), name, None)
            if base and issubclass(kind, base):
                return reducer
        if registered := cloudpickle.Pickler.dispatch_table.get(kind):
            return lambda _, obj: registered(obj)
        if kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__:
            return lambda *_: NotImplemented
        return stdlib.reduce_custom

    # What the reducers ask for.

    def add_view(self, view: View) -> int:
        view.label, view.remote = self.label, self.remote
        self.views.append(view)
        return len(self.views) - 1

    def caution(self, text: str) -> None:
        self.cautions[self.label, text] = None

    def token(self, obj: object) -> Any:
        """The reduction of a definition that the receiver already has."""
        token = self.tokens.get(id(obj))
        return None if token is None else (known, (token,))

    def by_name(self, obj: Any) -> bool:
        module = sys.modules.get(getattr(obj, "__module__", "__main__"))
        found: Any = module
        for part in getattr(obj, "__qualname__", getattr(obj, "__name__", "?")).split("."):
            found = getattr(found, part, None)
        if module is None or module.__name__ == "__main__" or found is not obj:
            return False
        self.met_importable(obj)
        return True

    def can_pickle(self, value: object) -> bool:
        if value is None or isinstance(value, (str, int)) or id(value) in self.trying:
            return True
        trial = Pickler(Discard(), self.tokens)
        trial.trying = self.trying | {id(value)}
        return trial.survey(value)

    def globals_of(self, code: CodeType, scope: dict[str, Any]) -> tuple[Any, list[Variable]]:
        """The stand-in for a function's globals, and the variables to put in it."""
        special = {k: scope[k] for k in ("__name__", "__package__", "__file__") if k in scope}
        home = self.notes.setdefault(("globals", id(scope)), special)
        users = scope.get("__name__") == "__main__"
        return home, [
            Variable(name if users else self.label, scope[name], home, name, watched=False)
            for name in names_in(code).reads
            if name in scope and name != "__builtins__"
        ]

    def met_importable(self, obj: Any) -> None:
        """A function or class goes by name."""

    # The reducers that need the books.

    def reduce_function(self, function: FunctionType) -> Any:
        if token := self.token(function):
            return token
        if definitions.is_importable(function):
            self.met_importable(function)
            return NotImplemented
        self.defined.append(function)
        if stdlib.is_dispatcher(function):
            return stdlib.reduce_dispatcher(function)
        return definitions.reduce_function(self, function)

    def reduce_class(self, kind: type) -> Any:
        if token := self.token(kind):
            return token
        if kind.__module__ == "builtins" and not kind.__flags__ & _HEAP_TYPE:
            return cloudpickle.cloudpickle._class_reduce(kind)
        if definitions.is_importable(kind):
            self.met_importable(kind)
            return NotImplemented
        return self.define_class(kind)

    def define_class(self, kind: type) -> Any:
        return definitions.reduce_class(kind, fresh=False)

    def reduce_module(self, module: ModuleType) -> Any:
        return cloudpickle.cloudpickle._module_reduce(module)

    def _reduce_sentinel(self, sentinel: object) -> Any:
        if token := self.token(sentinel):
            return token
        self.defined.append(sentinel)
        return NotImplemented

    def _reduce_variable(self, variable: Variable) -> Any:
        if variable.key in self.skipped:
            return nothing, ()
        if variable.key in self.bound:
            return (same, (variable.value,)) if variable.home is None else (nothing, ())
        self.bound[variable.key] = variable
        self.open.append(variable)
        self._switch_label(variable.label)
        where = variable.home, variable.name, variable.label, variable.watched
        return bind, (*where, variable.value, _EndOfVariable())

    def _end_variable(self, _: _EndOfVariable) -> Any:
        self.open.pop()
        self._switch_label(self.open[-1].label if self.open else "")
        return nothing, ()

    def _switch_label(self, label: str) -> None:
        written = self.sink.tell()
        self.sizes[self.label] += written - self._counted
        self.label, self._counted, self.anchor = label, written, None

    def _add_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        """Takes a buffer from a library with no reducer here, such as Arrow."""
        raw = buffer.raw()
        address, size = address_of(raw), raw.nbytes
        if size <= SMALL and not (size and shared_heap.holds(address)):
            return True
        owner, first = self.anchor or (raw.obj, len(self.views))
        view = View(FOREIGN, raw, owner, address, size, address, size, (), ())
        view.tag = len(self.views) - first
        self.buffers += self.add_view(view), size
        return False


_LIBRARY_REDUCERS: tuple[tuple[str, str, Reducer], ...] = (
    ("numpy", "ndarray", arrays.reduce_array),
    ("torch", "Tensor", tensors.reduce_tensor),
    ("pandas.core.generic", "NDFrame", dataframes.reduce_frame),
    ("pandas", "Index", dataframes.reduce_frame),
    ("pandas.arrays", "ArrowExtensionArray", dataframes.reduce_arrow_column),
)


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if obj is range or type(obj) is range:
            return NotImplemented
        raise _NotPlain


def dump_plain(obj: object) -> memoryview | None:
    """The fast path: numbers, strings, ranges and containers of them need none of the above."""
    sink = io.BytesIO()
    try:
        _PlainPickler(sink, 5).dump(obj)
    except (_NotPlain, RecursionError):
        return None
    return sink.getbuffer()
