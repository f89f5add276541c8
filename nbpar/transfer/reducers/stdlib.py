"""These reducers are for standard types that cloudpickle refuses, or that it would not rebuild."""

import functools
import io
import marshal
import pickle
import sys
import typing
import weakref
from types import CodeType
from typing import Any

from nbpar.transfer.objects.type_checks import CachedFunction
from .base import BasePickler, Reducer


def _reduce_cached(pickler: BasePickler, cached: Any) -> Any:
    if pickler.by_name(cached):
        return NotImplemented
    extras = {k: v for k, v in vars(cached).items() if k != "cache_parameters"}
    return _Forward.make, (_Forward(), cached.cache_parameters()), extras


class _Forward:
    """This stand-in lets a cache be made before its function, whose globals may name it."""

    __slots__ = ("cache",)
    cache: Any

    def __reduce__(self) -> Any:
        return _Forward, ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.cache().__wrapped__(*args, **kwargs)

    def make(self, parameters: dict[str, Any]) -> Any:
        cached = functools.lru_cache(**parameters)(self)
        self.cache = weakref.ref(cached)
        return cached


def reduce_dispatcher(function: Any) -> Any:
    """Reduce a ``functools.singledispatch`` function, whose own state has weak references."""
    return _make_dispatcher, (), dict(function.registry), None, None, _fill_dispatcher


def is_dispatcher(function: Any) -> bool:
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def _make_dispatcher() -> Any:
    return functools.singledispatch(_Forward())


def _fill_dispatcher(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    functools.update_wrapper(function, registry[object])


def _reduce_code(_: BasePickler, code: CodeType) -> Any:
    # cloudpickle drops the file's name. Version 2 gives the same bytes for the same code.
    try:
        return marshal.loads, (marshal.dumps(code, 2),)
    except ValueError:  # From Python 3.14, `x[1:]` makes a constant that version 2 cannot hold.
        blank = code.replace(co_consts=(None,) * len(code.co_consts))
        return _rebuild_code, (marshal.dumps(blank, 2), code.co_consts)


def _rebuild_code(blank: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(blank).replace(co_consts=constants)


def _reduce_dispatch_method(_: BasePickler, method: Any) -> Any:
    return type(method), (method.func,), {"dispatcher": method.dispatcher}


def _reduce_cached_property(_: BasePickler, prop: Any) -> Any:
    return type(prop), (prop.func,), {"attrname": prop.attrname}  # Its lock is left out.


def _reduce_param_spec(pickler: BasePickler, spec: Any) -> Any:
    return NotImplemented if pickler.by_name(spec) else (typing.ParamSpec, (spec.__name__,))


def _reduce_alias(pickler: BasePickler, alias: Any) -> Any:
    if pickler.by_name(alias):
        return NotImplemented
    kind: Any = type(alias)
    make = functools.partial(kind, type_params=alias.__type_params__)
    return make, (alias.__name__, alias.__value__)


def reduce_stream(_: BasePickler, stream: Any) -> Any:
    for name in ("stdout", "stderr"):
        if stream is getattr(sys, name) or stream is getattr(sys, f"__{name}__"):
            return getattr, (sys, name)
    if isinstance(stream, io.TextIOWrapper):
        # cloudpickle would send a snapshot of the file's text.
        raise pickle.PicklingError("cannot pickle an open file")
    return NotImplemented


def reduce_custom(pickler: BasePickler, obj: Any) -> Any:
    """Reduce an object by its own ``__reduce__``, which may answer with a name in ``__main__``."""
    reduction = obj.__reduce_ex__(5)
    if not isinstance(reduction, str) or getattr(obj, "__module__", None) != "__main__":
        return reduction
    if (token := pickler.token(obj)) is not None:
        return token
    if not hasattr(obj, "__dict__"):
        raise pickle.PicklingError(f"it can only be pickled as the name __main__.{reduction}")
    pickler.defined.append(obj)
    return object.__new__, (type(obj),), vars(obj)


REDUCERS: dict[Any, Reducer] = {
    CachedFunction: _reduce_cached,
    CodeType: _reduce_code,
    functools.singledispatchmethod: _reduce_dispatch_method,
    functools.cached_property: _reduce_cached_property,
    typing.ParamSpec: _reduce_param_spec,
    getattr(typing, "TypeAliasType", None): _reduce_alias,
}
