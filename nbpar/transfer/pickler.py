"""The pickler picks a reducer for each type, and records the variables that it meets."""

import contextlib
import io
import pickle
import sys
from collections import Counter
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle

from nbpar.adapters.cloudpickle_internals import is_importable, reduce_builtin_class, reduce_module
from .code import library_objects
from .code.variables import Variable, bind, identity, nothing
from .objects import numpy_nan
from .objects.type_checks import HEAP_TYPE, loaded_classes
from .reducers import (
    archives,
    arrays,
    arrow,
    built_classes,
    dataframes,
    definitions,
    exceptions,
    made_classes,
    numba_objects,
    polars_frames,
    recipes,
    remote,
    rng,
    stdlib,
    tensors,
    torch_modules,
    unfinished,
    wrappers,
)
from .reducers.base import BasePickler, Discard, Reducer, Sink, Unsendable


class _EndOfVariable:
    """This is a marker that is pickled after a variable's value."""


class Pickler(BasePickler):
    """This is a pickler with all of nbpar's reducers, which is used for one `dump`.

    It sends each function with its own copy of the globals that the function reads.
    """

    def __init__(self, sink: Sink, tokens: dict[int, int] | None = None) -> None:
        self.dispatch_table = {}  # `choose` consults the dispatch tables, once for each type.
        super().__init__(sink, tokens)
        #: These are the variables that are being pickled, outermost first.
        self.open_variables: list[Variable] = []
        #: By `Variable.key`, these are the variables that were pickled, and those to leave out.
        self.bound: dict[tuple[int, str], Variable] = {}
        self.skipped: set[tuple[int, str]] = set()
        #: This counts the pickled bytes by label, to the nearest 64 KiB frame.
        self.sizes: Counter[str] = Counter()
        #: This is the last object that was met. After an error, it is the likely cause.
        self.last: object = None
        self._counted = 0
        self._reducers: dict[int, Reducer] = {}

    def survey(self, value: object) -> bool:
        """Pickle a value only to record what it holds, and return whether that succeeded."""
        try:
            self.dump(value)
        except Exception:
            return False
        return True

    def reducer_override(self, obj: Any) -> Any:
        self.last = obj
        reducer = self._reducers.get(id(type(obj)))
        if reducer is None:
            reducer = self.choose(kind := type(obj))
            reducer = remote.for_remote(reducer, kind) if self.remote else reducer
            reducer = self._reducers[id(kind)] = library_objects.by_name_or(reducer, kind)
        return reducer(self, obj)

    def choose(self, kind: type) -> Reducer:
        """Return the reducer for a type."""
        cls = type(self)
        own: dict[type, Reducer] = {
            Variable: cls._reduce_variable,
            _EndOfVariable: cls._end_variable,
            unfinished.EndOfInputs: unfinished.reduce_end,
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
            if module in sys.modules and issubclass(kind, loaded_classes(module, name)):
                return reducer
        if reducer := torch_modules.reducer_for(kind) or numba_objects.reducer_for(kind):
            return reducer
        if registered := cloudpickle.Pickler.dispatch_table.get(kind):
            return wrappers.rebuilt_or(lambda _, obj: registered(obj), kind)
        plain = kind.__reduce__ is object.__reduce__ and kind.__reduce_ex__ is object.__reduce_ex__
        usual: Reducer = (lambda *_: NotImplemented) if plain else stdlib.reduce_custom
        return archives.reopened_or(wrappers.rebuilt_or(usual, kind), kind)

    def can_pickle(self, value: object) -> bool:
        if value is None or isinstance(value, (str, int)) or id(value) in self.on_trial:
            return True
        trial = Pickler(Discard(), self.tokens)
        trial.on_trial = self.on_trial | {id(value)}
        return trial.survey(value)

    def can_copy(self, value: object) -> bool:
        if id(value) in self.on_trial:
            return True
        trial = _CopyTrial(Discard(), self.tokens)
        trial.on_trial = self.on_trial | {id(value)}
        return trial.survey(value)

    def reduce_function(self, function: FunctionType) -> Any:
        if token := self.token(function):
            return token
        if is_importable(function):
            self.met_importable(function)
            return NotImplemented
        if "__wrapped__" in vars(function) and (
            rebuilt := wrappers.reduce_function(self, function)
        ):
            return rebuilt
        self.defined.append(function)
        if stdlib.is_dispatcher(function):
            return stdlib.reduce_dispatcher(function)
        return definitions.reduce_function(self, function)

    def reduce_class(self, kind: type) -> Any:
        if token := self.token(kind):
            return token
        if kind.__module__ == "builtins" and not kind.__flags__ & HEAP_TYPE:
            return reduce_builtin_class(kind)
        if is_importable(kind) and not made_classes.has_own_reducer(kind):
            self.met_importable(kind)
            return NotImplemented
        return built_classes.refine(self, kind, self.define_class(kind))

    def define_class(self, kind: type) -> Any:
        return definitions.reduce_class(kind, fresh=False)

    def reduce_module(self, module: ModuleType) -> Any:
        return made_classes.with_added_classes(module) or reduce_module(module)

    def _reduce_sentinel(self, sentinel: object) -> Any:
        if known := self.token(sentinel) or library_objects.find_anywhere(sentinel):
            return known
        self.defined.append(sentinel)
        return NotImplemented

    def _reduce_variable(self, variable: Variable) -> Any:
        if variable.key in self.skipped:
            return nothing, ()
        if variable.key in self.bound:
            return (
                (identity, (self.value_of(variable),)) if variable.home is None else (nothing, ())
            )
        if variable.home is not None and id(variable.value) in self.unfinished:
            self.unfinished[id(variable.value)].append(variable)
            return nothing, ()
        self.bound[variable.key] = variable
        self.open_variables.append(variable)
        self._switch_label(variable.label)
        where = variable.home, variable.name, variable.label, variable.watched
        return bind, (*where, *numpy_nan.marked([self.value_of(variable)]), _EndOfVariable())

    def value_of(self, variable: Variable) -> Any:
        """Return what to pickle as a variable's value."""
        return variable.value

    def _end_variable(self, _: _EndOfVariable) -> Any:
        self.open_variables.pop()
        self._switch_label(self.open_variables[-1].label if self.open_variables else "")
        return nothing, ()

    def _switch_label(self, label: str) -> None:
        written = self.sink.tell()
        self.sizes[self.label] += written - self._counted
        self.label, self._counted = label, written


class _CopyTrial(Pickler):
    """This tries to copy one part of a definition, and stops at the other definitions in it."""

    def reduce_function(self, function: FunctionType) -> Any:
        if function.__globals__.get("__name__") == "__main__":
            # The user's own decorator may wrap a library's, which is then on trial too.
            return nothing, (vars(function).get("__wrapped__"),)
        return super().reduce_function(function)

    def define_class(self, kind: type) -> Any:
        return nothing, ()


def recipe_of(definition: Any) -> recipes.Recipe | None:
    """Return the recipe of a class or wrapper that travels as one, and None for anything else."""
    if issubclass(type(definition), type):
        return built_classes.recipe_of(Pickler(Discard()), definition)
    if wrappers.may_need_recipe(definition):
        with contextlib.suppress(Unsendable):
            return wrappers.recipe_of(Pickler(Discard()), definition)
    return None


_LIBRARY_REDUCERS: tuple[tuple[str, str, Reducer], ...] = (
    ("numpy", "ndarray", arrays.reduce_array),
    ("torch", "Tensor", tensors.reduce_tensor),
    ("pandas.core.generic", "NDFrame", dataframes.reduce_frame),
    ("pandas", "Index", dataframes.reduce_frame),
    ("pandas.arrays", "ArrowExtensionArray", dataframes.reduce_arrow_column),
    ("pyarrow", "Array", arrow.reduce_array),
    ("pyarrow", "ChunkedArray", arrow.reduce_column),
    ("pyarrow", "RecordBatch", arrow.reduce_table),
    ("pyarrow", "Table", arrow.reduce_table),
    ("datasets.table", "InMemoryTable", arrow.reduce_dataset_table),
    ("polars", "DataFrame", polars_frames.reduce_frame),
    ("polars", "Series", polars_frames.reduce_series),
)


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if obj is range or type(obj) is range:
            return NotImplemented
        raise _NotPlain


def dump_plain(obj: object) -> memoryview | None:
    """Pickle numbers, strings, ranges and containers of them quickly. Return None for the rest."""
    sink = io.BytesIO()
    try:
        _PlainPickler(sink, 5).dump(obj)
    except (_NotPlain, RecursionError):
        return None
    return sink.getbuffer()
