"""This module makes nbpar's context the default of `multiprocessing` and its fork `multiprocess`.

It also makes nbpar's backend the default of joblib, in place of loky.

A package is patched now if it is loaded, and otherwise when it is imported. Each patch records how
to undo it. A function that was stored anywhere but under its own name in a module stays as it was.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from nbpar.adapters import joblib_internals
from nbpar.runtime.common.import_hook import ImportHook
from nbpar.runtime.common.options import DEFAULTS
from . import identity, queues
from .context import Process, get_context

PACKAGES = ("multiprocessing", "multiprocess")
#: These functions of the package would make standard objects, whatever the default context is.
_FACTORIES = ("Pool", "Manager", "Pipe", "Queue", "JoinableQueue", "SimpleQueue")
_LOCKS = ("Lock", "RLock", "Semaphore", "BoundedSemaphore")
#: These methods decide how a process starts, and what it runs.
_STARTING = ("_Popen", "start", "_bootstrap", "run")

_undo = contextlib.ExitStack()
_patched: set[str] = set()


def install() -> None:
    if not _patched:
        _undo.callback(_patched.clear)
        _undo.callback(ImportHook(tuple(_PATCHES), _patch).remove)
    for name, (_, last_name) in _PATCHES.items():
        # One that is still being imported is patched when that has finished.
        if hasattr(sys.modules.get(name), last_name):
            _patch(name)


def uninstall() -> None:
    _undo.close()


def _patch(name: str) -> None:
    if name not in _patched:
        _patched.add(name)
        _PATCHES[name][0](sys.modules[name])


def _patch_pool(module: ModuleType) -> None:
    """Patch `Pool` in place, since libraries have imported it and `ThreadPool` is built on it."""
    original = module.Pool.__init__

    @functools.wraps(original)
    def start(
        self: Any,
        processes: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
        context: Any = None,
    ) -> None:
        from .pool import convert

        arguments = processes, initializer, initargs, maxtasksperchild
        chosen = context or module.get_context()
        if convert(self, module, chosen, functools.partial(_starts_as_ours, module)):
            self._start(*arguments, chosen)
        else:
            original(self, *arguments, context)

    _undo.callback(setattr, module.Pool, "__init__", original)
    module.Pool.__init__ = start


def _starts_as_ours(pool_module: ModuleType, kind: type) -> bool:
    """Return whether nbpar starts the processes of this class, and they run nothing of its own."""
    package = sys.modules[str(pool_module.__package__)]
    default = [package.Process] if package.get_context() is get_context() else []
    return any(
        all(getattr(kind, name, None) is getattr(ours, name) for name in _STARTING)
        for ours in (Process, *default)
    )


def _patch_queues(module: ModuleType) -> None:
    """Patch the queue classes in place, for code that builds on them and not on a context."""

    def converting(original: Any) -> Any:
        @functools.wraps(original)
        def start(self: Any, *args: Any, ctx: Any, **kwargs: Any) -> None:
            original(self, *args, ctx=ctx, **kwargs)
            if ctx is get_context():
                queues.convert(self)

        return start

    for kind in (module.Queue, module.SimpleQueue):
        _undo.callback(setattr, kind, "__init__", kind.__init__)
        kind.__init__ = converting(kind.__init__)


def _patch_managers(module: ModuleType) -> None:
    """Patch `BaseManager` in place, since a manager of the user's own objects is built on it."""
    original = module.BaseManager.start

    @functools.wraps(original)
    def start(self: Any, *args: Any, **kwargs: Any) -> None:
        from . import managers

        if self._ctx is get_context():
            managers.start(self, functools.partial(original, self, *args, **kwargs))
        else:
            original(self, *args, **kwargs)

    _undo.callback(setattr, module.BaseManager, "start", original)
    module.BaseManager.start = start


def _patch_package(package: ModuleType) -> None:
    identity.copy_to(package.process)
    contexts, default = package.context._concrete_contexts, package.context._default_context
    _undo.callback(contexts.update, dict(contexts))
    _undo.callback(vars(default).update, dict(vars(default)))
    contexts.update(dict.fromkeys(contexts.keys() & {"spawn", "forkserver"}, get_context()))
    # Any earlier default goes, as one that its first use fixed cannot be told from a chosen one.
    default._default_context = get_context()
    default._actual_context = None

    if fork := contexts.get("fork"):
        _undo.callback(setattr, fork.Process, "_Popen", vars(fork.Process)["_Popen"])
        fork.Process._Popen = staticmethod(_budgeted(package, fork.Process._Popen))

    replacements = {name: _factory(default, name) for name in _FACTORIES + _LOCKS}
    replacements["set_start_method"] = _repeatable(package.set_start_method)
    for attribute, new in replacements.items():
        # The new function gets the old one's help, and is pickled as the package's attribute.
        functools.update_wrapper(new, old := getattr(package, attribute))
        new.__module__, new.__qualname__ = package.__name__, old.__name__
        _rebind(attribute, old, new)
        _undo.callback(_rebind, attribute, new, old)


def _patch_joblib(joblib: ModuleType) -> None:
    if joblib_internals.is_supported(joblib):
        joblib_internals.replace_default(joblib, "loky", "nbpar")
        _undo.callback(joblib_internals.replace_default, joblib, "nbpar", "loky")


def _budgeted(package: ModuleType, start: Any) -> Callable[..., Any]:
    """Put an explicit fork under the process budget. nbpar cannot kill one, but can refuse it."""

    def fork(process: Any) -> Any:
        from nbpar.runtime.pool.local import POOL

        forked = sum(
            not type(child._popen).__module__.startswith("nbpar.")
            for child in package.active_children()
        )
        DEFAULTS.options.require_room(len(POOL.leased) + forked + 1)
        return start(process)

    return fork


def _factory(default: Any, name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(default.get_context(), name)(*args, **kwargs)


def _repeatable(set_start_method: Any) -> Callable[..., Any]:
    """Let the start method be set more than once, since a cell may be run again."""
    return lambda method, force=False: set_start_method(method, force=True)


def _rebind(attribute: str, old: object, new: object) -> None:
    """Replace a function in every module, since torch and notebooks import it by name."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get(attribute) is old:
                names[attribute] = new


#: By module, its patch and a name that it defines near its end.
_PATCHES: dict[str, tuple[Callable[[ModuleType], None], str]] = {
    **dict.fromkeys(PACKAGES, (_patch_package, "set_start_method")),
    **{f"{name}.pool": (_patch_pool, "ThreadPool") for name in PACKAGES},
    "multiprocessing.queues": (_patch_queues, "SimpleQueue"),
    "multiprocessing.managers": (_patch_managers, "SyncManager"),
    "joblib": (_patch_joblib, "parallel_config"),
}
