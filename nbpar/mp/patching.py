"""Makes nbpar's context the default of `multiprocessing`, and of its fork `multiprocess`."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.options import DEFAULTS

from .context import get_context

PACKAGES = ("multiprocessing", "multiprocess")
_POOLS = tuple(f"{name}.pool" for name in PACKAGES)
#: The stock functions make stock objects whatever the default context is.
_FACTORIES = ("Pool", "Manager", "Pipe", "Queue", "JoinableQueue", "SimpleQueue")
_LOCKS = ("Lock", "RLock", "Semaphore", "BoundedSemaphore")

_undo = contextlib.ExitStack()
_patched: set[str] = set()


def install() -> None:
    if not _patched:
        _undo.callback(_patched.clear)
        _undo.callback(ImportHook(PACKAGES + _POOLS, _patch).remove)
    for name in PACKAGES:
        # One that is still being imported is patched when that has finished.
        if hasattr(sys.modules.get(name), "set_start_method"):
            _patch(name)
        if hasattr(sys.modules.get(f"{name}.pool"), "ThreadPool"):
            _patch(f"{name}.pool")


def uninstall() -> None:
    _undo.close()


def _patch(name: str) -> None:
    if name in _patched:
        return
    _patched.add(name)
    (_patch_pool if name in _POOLS else _patch_package)(sys.modules[name])


def _patch_pool(module: ModuleType) -> None:
    """The class itself stays: libraries have imported it, and `ThreadPool` is built on it."""
    stock = module.Pool.__init__

    @functools.wraps(stock)
    def start(
        self: Any,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        from .pool import take_over

        arguments = processes, initializer, initargs, maxtasksperchild
        if (context or module.get_context()) is not get_context() or not take_over(self, module):
            stock(self, *arguments, context)
        else:
            self._start(*arguments)

    _undo.callback(setattr, module.Pool, "__init__", stock)
    module.Pool.__init__ = start


def _patch_package(package: ModuleType) -> None:
    contexts, default = package.context._concrete_contexts, package.context._default_context
    _undo.callback(contexts.update, dict(contexts))
    _undo.callback(vars(default).update, dict(vars(default)))
    contexts.update(
        {method: get_context() for method in ("spawn", "forkserver") if method in contexts}
    )
    # A default that was fixed by first use cannot be told from one that was chosen.
    default._default_context = get_context()
    default._actual_context = None

    if fork := contexts.get("fork"):
        _undo.callback(setattr, fork.Process, "_Popen", vars(fork.Process)["_Popen"])
        fork.Process._Popen = staticmethod(_budgeted(package, fork.Process._Popen))

    replacements = {
        factory: _dispatcher(package, default, factory) for factory in _FACTORIES + _LOCKS
    }
    replacements["set_start_method"] = _repeatable(package.set_start_method)
    for attribute, new in replacements.items():
        old = getattr(package, attribute)
        _rebind(attribute, old, new)
        _undo.callback(_rebind, attribute, new, old)


def _budgeted(package: ModuleType, start: Any) -> Callable[..., Any]:
    """An explicit fork is not nbpar's to kill, but it can be refused."""

    def fork(process: Any) -> Any:
        from nbpar.runtime.pool.local import POOL

        from .popen import Popen

        forked = sum(not isinstance(child._popen, Popen) for child in package.active_children())
        DEFAULTS.options.require_room(len(POOL.leased) + forked + 1)
        return start(process)

    return fork


def _dispatcher(package: ModuleType, default: Any, factory: str) -> Callable[..., Any]:
    def make(*args: Any, **kwargs: Any) -> Any:
        return getattr(default.get_context(), factory)(*args, **kwargs)

    return _named(make, getattr(package, factory), package)


def _repeatable(stock: Any) -> Callable[..., Any]:
    def set_start_method(method: str | None, force: bool = False) -> None:
        stock(method, force=True)  # A cell is run again; a script is not.

    return _named(set_start_method, stock, sys.modules[stock.__module__.partition(".")[0]])


def _named(new: Callable[..., Any], old: Any, package: ModuleType) -> Callable[..., Any]:
    """So that it has the old one's help, and is pickled as the package's attribute."""
    functools.update_wrapper(new, old)
    new.__module__, new.__qualname__ = package.__name__, old.__name__
    return new


def _rebind(attribute: str, old: object, new: object) -> None:
    """Also where `from multiprocessing import Pool` has put it, as torch and notebooks do."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get(attribute) is old:
                names[attribute] = new
