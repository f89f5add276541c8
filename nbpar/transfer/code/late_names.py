"""These stand in for `globals`, `eval` and `exec` in a worker, and fetch the names that they miss.

Only the variables that the code names are sent ahead, so ``globals()[f"model_{n}"]`` would fail.
Code that uses one of these three functions gets the stand-in among its globals.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NoReturn

from nbpar.errors import TransferError
from .code_names import names_in


@dataclass
class Notebook:
    """This is a worker's way to the kernel's variables."""

    namespace: dict[str, Any] = field(default_factory=dict)
    #: This stores a variable in the namespace and returns it, or raises `LookupError`.
    fetch: Callable[[str], Any] = dict[str, Any]().__getitem__
    names: Callable[[], list[str]] = list


KERNEL = Notebook()


@dataclass
class _Unsent:
    """This stands for a variable that cannot be sent, in code that goes through all of them."""

    _error: TransferError

    def _fail(self, *_: Any, **__: Any) -> NoReturn:
        raise self._error

    __getattr__ = __call__ = __getitem__ = __iter__ = _fail


class _Globals(dict[str, Any]):
    """This acts as the notebook's whole namespace. It is a dict, since C code may insist on one."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        super().__init__(namespace)
        self.namespace = namespace
        self._is_listing = False

    def __getitem__(self, name: str) -> Any:
        try:
            if name not in self.namespace and isinstance(name, str):
                KERNEL.fetch(name)
        except LookupError:
            raise KeyError(name) from None
        except TransferError as error:
            if self._is_listing:
                return _Unsent(error)
            raise
        return self.namespace[name]

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: object) -> bool:
        return name in self.namespace or name in KERNEL.names()

    def keys(self) -> Any:
        self._is_listing = True
        own = (name for name in self.namespace if name not in STAND_INS)
        return dict.fromkeys([*KERNEL.names(), *own]).keys()

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()

    def copy(self) -> dict[str, Any]:
        return {name: self[name] for name in self.keys()}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()


def _forwarded(name: str) -> Callable[..., Any]:
    def change(self: _Globals, *args: Any, **kwargs: Any) -> Any:
        result = getattr(self.namespace, name)(*args, **kwargs)
        dict.clear(self)
        dict.update(self, self.namespace)
        return result

    return change


for _method in ("__setitem__", "__delitem__", "pop", "setdefault", "update"):
    setattr(_Globals, _method, _forwarded(_method))


def fetching_globals() -> dict[str, Any]:
    scope = sys._getframe(1).f_globals
    return _Globals(scope) if scope is KERNEL.namespace else scope


def _run(run: Callable[..., Any], source: Any, scope: Any, names: Any, **options: Any) -> Any:
    caller = sys._getframe(2)
    if scope is None:
        scope, names = caller.f_globals, caller.f_locals if names is None else names
    scope, names = (s.namespace if isinstance(s, _Globals) else s for s in (scope, names))
    if scope is KERNEL.namespace:
        with contextlib.suppress(SyntaxError, TypeError, ValueError):  # `run` will raise it.
            is_code = isinstance(source, CodeType)
            code = source if is_code else compile(source.strip(), "<string>", "exec")
            for name in names_in(code).reads:
                if name not in scope and name not in (names or ()):
                    with contextlib.suppress(LookupError, TransferError):  # It may not be needed.
                        KERNEL.fetch(name)
    return run(source, scope, names, **options)


def fetching_eval(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
    return _run(eval, source, globals, locals)


def fetching_exec(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> Any:
    return _run(exec, source, globals, locals, **options)


STAND_INS = {"globals": fetching_globals, "eval": fetching_eval, "exec": fetching_exec}
